"""A check against a signature says what it left out, and gives only advice that can be followed."""

import json

import pytest
from signing_support import ARRAYS, Signed, verdict, write_gguf
from support import finish_gguf, save

import rxhash

HALVES = {name: each.astype("float16") for name, each in ARRAYS.items()}


def pipeline(folder):
    for part in ("unet", "vae"):
        save(folder / part / "model.safetensors", ARRAYS)
        (folder / part / "config.json").write_text("{}")
    parts = {"_class_name": "Pipeline", "unet": ["diffusers", "UNet"], "vae": ["diffusers", "Vae"]}
    (folder / "model_index.json").write_text(json.dumps(parts))
    return folder


@pytest.mark.parametrize("form", [str, lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True)])
def test_only_a_signature_replaces_a_signature(tmp_path, form):
    signed = Signed(tmp_path)
    signed.sig.write_text(before := form(signed.sig.read_text()))
    with pytest.raises(rxhash.FormatError, match="would replace"):
        signed.manifest.save(signed.sig)
    assert signed.sig.read_text() == before
    rxhash.sign(signed.source, key=signed.keys.private, out=signed.sig)
    assert signed.sig.read_text() != before
    assert signed.verify().identical


def test_a_dash_is_no_file_name(tmp_path, monkeypatch):
    signed = Signed(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rxhash.FormatError, match="path of a file"):
        rxhash.sign(signed.source, key=signed.keys.private, out="-")


def test_a_conversion_is_sent_to_its_original(tmp_path):
    import gguf

    signed, file = Signed(tmp_path), tmp_path / "converted.gguf"
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tensor("token_embd.weight", ARRAYS["a"].astype("float32"))
    finish_gguf(writer)
    with pytest.raises(rxhash.FormatError, match="--against ORIGINAL"):
        signed.verify(file)
    (signed.source / "model.safetensors").unlink()
    file = file.rename(signed.source / file.name)
    assert "--against ORIGINAL" in str(signed.failure())
    rxhash.sign(file, key=signed.keys.private, out=signed.sig)
    with pytest.raises(rxhash.FormatError, match="--against ORIGINAL"):
        signed.verify(ARRAYS)


def test_a_refused_option_is_not_left_as_the_remedy(tmp_path):
    signed = Signed(tmp_path, pipeline(tmp_path / "pipeline"))
    (signed.source / "vae/model.safetensors").unlink()
    assert "can't be used with a signature" in str(signed.failure())


def test_a_component_is_sent_to_its_folder(tmp_path):
    signed = Signed(tmp_path, pipeline(tmp_path / "pipeline"))
    assert "a subfolder of the signed folder" in str(signed.failure(signed.source / "unet"))
    assert "has the bytes of the signed" in str(signed.failure(signed.source / "unet/model.safetensors"))


def test_other_signed_weights(tmp_path):
    main = save(tmp_path / "model/model.safetensors", ARRAYS)
    variant = save(tmp_path / "model/model.fp16.safetensors", HALVES)
    signed = Signed(tmp_path, main.parent)
    assert "nor any tensors in 'model.fp16.safetensors'" in verdict(signed.verify(main))
    assert "has the bytes of the signed 'model.fp16.safetensors'" in str(signed.failure(variant))
    main.unlink()
    assert signed.failure().names == ["model.safetensors"]
    save(variant, HALVES | {"c": -HALVES["c"]})
    assert "has the bytes" not in str(signed.failure(variant))


def test_metadata_is_not_counted_as_a_tensor(tmp_path):
    signed = Signed(tmp_path, write_gguf(tmp_path / "model.gguf"))
    failure = signed.failure(write_gguf(tmp_path / "other.gguf", template="other"))
    assert str(failure).startswith("DIFFERENT: 1 other value not as signed")
