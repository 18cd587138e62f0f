"""Errors tell their cause by class and by field, and keep it when they are sent to another rank."""

import pickle

import numpy as np
import pytest
from support import entry, raw_file

from rxhash import FormatError, _errors, digest, token_digest
from rxhash._base.parsing import parse_json

GOOD = raw_file({"a": entry(0, 4)}, b"abcd")


def sent(error):
    return pickle.loads(pickle.dumps(error))


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"model.safetensors": GOOD + b"x"}, _errors.NeedsOptionError),
        ({"model.safetensors": b"\x89HDF" + bytes(20)}, _errors.UnreadFormatError),
        ({"model.gguf": b"GGUF\0\0\0\3" + bytes(16)}, _errors.UnreadFormatError),
        ({"model.bin": b"<html>Sign in</html>"}, _errors.PlaceholderError),
        ({"a.safetensors": GOOD, "b.safetensors": GOOD}, _errors.ChoiceError),
        ({"model.fp16.safetensors": GOOD, "model.bf16.safetensors": GOOD}, _errors.VariantError),
        ({"model.onnx": b"x"}, _errors.UnreadFolderError),
        ({"model.safetensors": GOOD[:-1]}, FormatError),
    ],
)
def test_the_class_tells_the_cause_whatever_the_folder_is_called(tmp_path, files, kind):
    folder = tmp_path / "(--lenient) `rxhash sum`"
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(FormatError) as caught:
        digest(folder)
    assert type(sent(caught.value)) is kind
    assert str(sent(caught.value)) == str(caught.value)


def test_a_parse_error_keeps_its_cause():
    with pytest.raises(_errors.ParseError) as caught:
        parse_json('{"a. b": 1, "a. b": 2}', "x.json")
    copy = sent(caught.value)
    assert copy.cause == "the key 'a. b' appears twice"
    assert str(copy) == str(caught.value)


def test_an_id_that_is_too_large_is_blamed_on_its_file(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([2**63], np.uint64))
    with pytest.raises(FormatError) as caught:
        token_digest(tmp_path / "ids.npy")
    assert str(caught.value).count(str(tmp_path / "ids.npy")) == 1
