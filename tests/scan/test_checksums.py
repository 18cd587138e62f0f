"""`scan` fails a file that differs from a checksum that it carries, and no intact one."""

import hashlib
import json
import os
import shutil
import time

import numpy as np
import pytest
import torch
from support import SMOL, VECTORS, cli, save, save_sharded, weights

from rxhash import FormatError, digest, scan

COMMIT = "c" * 40
LORA = VECTORS / "kohya/lora.safetensors"


def statuses(source, **options):
    found = scan(source, **options).to_dict()["checksums"]
    return {(each["file"], each["kind"]): each["status"] for each in found}


def failed(source, **options):
    return {each.name for each in scan(source, **options).problems if each.kind == "checksum"}


def flip(path, at=-4):
    data = bytearray(path.read_bytes())
    data[data.index(at) if isinstance(at, bytes) else at] ^= 1
    path.write_bytes(data)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_hash(data, algorithm="sha1"):
    return hashlib.new(algorithm, b"blob %d\0" % len(data) + data).hexdigest()


def cache(tmp_path, layout="links", tree=False):
    """A snapshot, laid out as huggingface_hub does it."""
    repository, listing = tmp_path / "hub/models--org--name", {}
    snapshot = repository / "snapshots" / COMMIT
    save(snapshot / "model.safetensors", weights())
    (snapshot / "sub").mkdir()
    (snapshot / "sub/notes.txt").write_text("some notes")
    (snapshot / "config.json").write_text('{"layers": 12}')
    (repository / "blobs").mkdir()
    for name in ("model.safetensors", "sub/notes.txt", "config.json"):
        data, is_lfs = (snapshot / name).read_bytes(), name == "model.safetensors"
        etag = sha256(data) if is_lfs else git_hash(data, "sha256" if layout == "git-sha256" else "sha1")
        listing[name] = {"blob_id": "0" * 40, "lfs_sha256": etag} if is_lfs else {"blob_id": etag}
        if layout != "plain":
            blob = (snapshot / name).rename(repository / "blobs" / etag)
            (snapshot / name).symlink_to(os.path.relpath(blob, (snapshot / name).parent))
            if layout == "xet" and is_lfs:
                (tmp_path / "hub/blobs/ab").mkdir(parents=True)
                blob.symlink_to(blob.rename(tmp_path / "hub/blobs/ab" / ("ab" * 32)))
    if tree:
        (repository / "trees").mkdir()
        listing["never-downloaded.bin"] = {"blob_id": "1" * 40}
        (repository / f"trees/{COMMIT}.json").write_text(json.dumps({"format_version": 1, "files": listing}))
    return snapshot


@pytest.mark.parametrize(
    ("layout", "tree"),
    [("links", False), ("links", True), ("git-sha256", False), ("xet", False), ("plain", True)],
)
def test_one_wrong_byte_in_any_file_of_a_snapshot(tmp_path, layout, tree):
    snapshot = cache(tmp_path, layout, tree)
    assert list(statuses(snapshot).values()) == ["ok"] * 3
    assert scan(snapshot).to_dict()["unchecked_names"] == []
    for name in ("model.safetensors", "sub/notes.txt", "config.json"):
        flip(snapshot / name)
        assert failed(snapshot) == {name}
        flip(snapshot / name)


def test_a_real_snapshot_passes(hub_model):
    found = statuses(hub_model(SMOL))
    assert {("model.safetensors", "hub"), ("config.json", "hub")} <= found.keys()
    assert set(found.values()) == {"ok"}


def test_a_snapshot_with_no_record_is_said_to_be_unverified(tmp_path):
    snapshot = cache(tmp_path, "plain")
    assert set(statuses(snapshot).values()) == {"unchecked"}
    assert "the cache records no hash" in str(scan(snapshot))
    assert "config.json" in scan(snapshot).to_dict()["unchecked_names"]


def test_a_masked_lfs_hash_does_not_fall_back_on_the_pointer(tmp_path):
    snapshot = cache(tmp_path, tree=True)
    tree = snapshot.parents[1] / f"trees/{COMMIT}.json"
    tree.write_text(tree.read_text().replace(sha256((snapshot / "model.safetensors").read_bytes()), "*" * 64))
    assert set(statuses(snapshot).values()) == {"ok"}


def test_a_cached_file_under_any_name(tmp_path):
    file = cache(tmp_path) / "model.safetensors"
    (tmp_path / "mine.safetensors").symlink_to(file)
    flip(file)
    for path in (file, file.resolve(), tmp_path / "mine.safetensors"):
        assert failed(path) == {path.name}


@pytest.mark.parametrize(
    "damage", [lambda blob: flip(blob, 8), lambda blob: os.truncate(blob, 300), os.remove]
)
def test_damage_that_keeps_a_file_from_being_parsed(tmp_path, damage):
    snapshot = cache(tmp_path)
    damage((snapshot / "model.safetensors").resolve())
    done = cli("scan", snapshot)
    assert (done.returncode, done.stderr) == (1, "")
    assert "checksum    model.safetensors: " in done.stdout
    assert "--force-download" in done.stdout
    assert scan(snapshot).to_dict()["unchecked_names"] == ["all tensors"]


def test_a_wrong_option_stays_an_error(tmp_path):
    flip((snapshot := cache(tmp_path)) / "config.json")
    for options in ({"variant": "fp16"}, {"include": "nothing"}):
        with pytest.raises(FormatError):
            scan(snapshot, **options)


def test_a_local_dir_is_trusted_only_for_files_not_written_since(tmp_path):
    file = save(tmp_path / "unet/model.safetensors", weights())
    record = tmp_path / ".cache/huggingface/download/unet/model.safetensors.metadata"
    record.parent.mkdir(parents=True)
    record.write_text(f"{COMMIT}\n{sha256(file.read_bytes())}\n{time.time()}\n")
    assert statuses(file.parent) == {(file.name, "hub"): "ok"}
    flip(file)
    os.utime(file, (0, 0))
    assert failed(file.parent) == {file.name}
    os.utime(file, (0, time.time() + 60))
    assert (statuses(file), scan(file).healthy) == ({(file.name, "hub"): "stale"}, True)


@pytest.mark.parametrize("name", ["model.pt", "model.npz"])
def test_a_zip_member_that_fails_its_crc(tmp_path, name):
    arrays, path = weights(), tmp_path / name
    if name.endswith("pt"):
        torch.save({key: torch.from_numpy(each) for key, each in arrays.items()}, path)
    else:
        np.savez(path, **arrays)
    assert statuses(path) == {(name, "zip CRC"): "ok"}
    flip(path, arrays["b"].tobytes())
    assert failed(path) == failed(tmp_path) == {name}
    os.truncate(path, 500)
    assert "cut short" in scan(path).problems[0].detail


def test_every_damaged_byte_of_an_archive_gets_a_verdict_or_a_clear_error(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", w=weights()["a"])
    intact, expected = path.read_bytes(), scan(path).tensors
    for at in range(len(intact)):
        path.write_bytes(intact[:at] + bytes([intact[at] ^ 0x84]) + intact[at + 1 :])
        try:
            result = scan(path)
        except FormatError:
            continue
        assert not result.healthy or result.tensors == expected


def test_a_crc_of_zero_means_none(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.rand(4, 4)}, tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert statuses(tmp_path) == {("model.pt", "zip CRC"): "unchecked"}


def test_an_intact_side_file_is_verified_but_not_called_scanned(tmp_path):
    save(tmp_path / "model.safetensors", weights())
    torch.save({"exp_avg": torch.ones(64)}, tmp_path / "optimizer.pt")
    result = scan(tmp_path)
    assert result.to_dict()["unchecked_names"] == []
    assert "optimizer.pt: by zip CRC; its values were not scanned" in str(result)
    flip(tmp_path / "optimizer.pt", np.ones(64, "f4").tobytes())
    assert failed(tmp_path) == {"optimizer.pt"}


def test_kohyas_hash(tmp_path, store):
    path = tmp_path / LORA.name
    shutil.copyfile(LORA, path)
    assert statuses(path) == {(path.name, "sshs_model_hash"): "ok"}
    assert list(statuses(store.put(path.name, path.read_bytes())).values()) == ["unchecked"]
    flip(path)
    assert "kept the old metadata" in scan(path).problems[0].detail
    os.truncate(path, path.stat().st_size - 9)
    assert failed(tmp_path) == {path.name}


def test_modelspecs_hash(tmp_path):
    arrays, path = {"a": np.arange(6, dtype="f2"), "b": np.arange(6, dtype="f4")}, tmp_path / "m.safetensors"
    stored, by_name = (sha256(b"".join(arrays[key].tobytes() for key in order)) for order in ("ba", "ab"))
    for text, status in [(stored.upper(), "ok"), (by_name, "ok"), ("1" * 64, "failed"), ("abc", "unchecked")]:
        save(path, arrays, metadata={"modelspec.hash_sha256": f"0x{text}"})
        assert list(statuses(path).values()) == [status]
    save(path, arrays, metadata={"modelspec.hash_sha256": stored, "sshs_model_hash": "1" * 64})
    assert (list(statuses(path).values()), scan(path).healthy) == (["ok", "stale"], True)


@pytest.fixture
def megatron(tmp_path):
    return shutil.copytree(VECTORS / "megatron/mcore-0.19.2", tmp_path / "step")


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp", "metadata.json"])
def test_megatrons_list(megatron, name):
    assert set(statuses(megatron).values()) == {"ok"}
    flip(megatron / name, 0)
    assert failed(megatron) == {name}
    os.remove(megatron / name)
    assert failed(megatron) == {name}


def test_every_archive_of_a_distcp_file_is_checked(tmp_path):
    import torch.distributed.checkpoint as dcp

    arrays = weights()
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({name: torch.from_numpy(each) for name, each in arrays.items()}, checkpoint_id=tmp_path)
    assert statuses(tmp_path) == {("__0_0.distcp", "zip CRC"): "ok"}
    intact = (tmp_path / "__0_0.distcp").read_bytes()
    for each in arrays.values():
        flip(tmp_path / "__0_0.distcp", each.tobytes())
        assert failed(tmp_path) == {"__0_0.distcp"}
        (tmp_path / "__0_0.distcp").write_bytes(intact)


def test_a_list_can_not_lead_out_of_its_folder(megatron):
    (outside := megatron.parent / "outside").write_bytes(b"x")
    for name in ("../outside", str(outside)):
        listing = {"algorithm": "sha256", "files": {name: sha256(b"x")}}
        (megatron / "integrity.json").write_text(json.dumps(listing))
        (problem,) = scan(megatron).problems
        assert (problem.name, "outside its folder" in problem.detail) == ("integrity.json", True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheme": "flat"},
        {"scheme": "strict"},
        {"whole": True},
        {"exclude": "a"},
        {"cast": "float64"},
        {"rename": {"^(.)$": r"model.\1"}},
        {"split": {"c": (0, [("c1", 2), ("c2", 2)])}},
    ],
)
def test_a_manifest_is_checked_with_its_own_options(tmp_path, options):
    arrays = weights()
    save_sharded(tmp_path, arrays)
    digest(tmp_path, **options).save(tmp_path / "weights.json")
    assert statuses(tmp_path) == statuses(tmp_path, include="a")
    assert statuses(tmp_path)["weights.json", "manifest"] == "ok"
    flip(tmp_path / "model-00002-of-00002.safetensors")
    assert failed(tmp_path) == {"weights.json"}
    assert "b'" in scan(tmp_path).problems[0].detail


def test_a_whole_manifest_covers_the_other_files(tmp_path):
    save(tmp_path / "model.safetensors", weights())
    (tmp_path / "config.json").write_text('{"layers": 12}')
    (tmp_path / "notes.txt").write_text("some notes")
    digest(tmp_path, whole=True).save(tmp_path / "weights.json")
    assert scan(tmp_path).to_dict()["unchecked_names"] == []
    flip(tmp_path / "config.json", b"2")
    assert "'config.json/layers'" in scan(tmp_path).problems[0].detail


def test_a_plain_manifest_needs_no_second_read(tmp_path):
    digest(save(tmp_path / "model.safetensors", weights())).save(tmp_path / "weights.json")
    totals = []
    assert list(statuses(tmp_path, progress=lambda _, total: totals.append(total)).values()) == ["ok"]
    assert max(totals) == sum(each.nbytes for each in weights().values())


@pytest.mark.parametrize(
    ("other", "options", "status"),
    [
        (weights(seed=1), {}, "stale"),
        (weights("x", "y"), {}, "stale"),
        (weights("a"), {}, "ok"),
        (weights("a", "b", "c", "d"), {}, "failed"),
        (weights(), {"rename": str.upper}, "unchecked"),
        (weights(), {"rename": {"a": lambda _: "z"}}, "unchecked"),
        (weights(), {"rename": {"(a+)+$": "z"}}, "unchecked"),
    ],
)
def test_a_manifest_of_something_else(tmp_path, other, options, status):
    save(tmp_path / "model.safetensors", weights())
    digest(other, **options).save(tmp_path / "other.json")
    assert list(statuses(tmp_path).values()) == [status]
    assert scan(tmp_path).healthy is (status != "failed")


@pytest.mark.parametrize("option", ["rename", "split", "include", "exclude", "cast", "threads"])
@pytest.mark.parametrize("value", [7, [7], {"a": 7}, {"(": [0, 1]}])
def test_a_manifest_with_nonsense_for_options_is_unverified(tmp_path, option, value):
    digest(save(tmp_path / "model.safetensors", weights())).save(path := tmp_path / "weights.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"options": {option: value}}))
    assert list(statuses(tmp_path).values()) == ["unchecked"]


def test_a_file_name_stays_text(tmp_path):
    save(tmp_path / "model.safetensors", weights())
    (tmp_path / "\x1b[2J.pt").write_bytes(b"PK\3\4 and no more")
    assert "checksum    \\x1b[2J.pt: " in str(scan(tmp_path))


@pytest.mark.parametrize("layout", ["links", "xet"])
def test_a_repository_names_each_file_once(tmp_path, layout):
    repository = (snapshot := cache(tmp_path, layout)).parents[1]
    assert list(statuses(repository).values()) == ["ok"] * 3
    assert scan(repository).to_dict()["unchecked_names"] == []
    flip(snapshot / "config.json")
    assert failed(repository) == {f"snapshots/{COMMIT}/config.json"}


@pytest.mark.parametrize("content", [b"", bytes(4096)])
def test_a_torch_file_that_was_never_filled(tmp_path, content):
    save(tmp_path / "model.safetensors", weights())
    for name in ("optimizer.pt", "._optimizer.pt", "tokens.bin"):
        (tmp_path / name).write_bytes(content)
    assert failed(tmp_path) == {"optimizer.pt"}


def test_the_model_file_of_deepspeed_counts_as_scanned():
    found = scan(VECTORS / "deepspeed/zero2").to_dict()["checksums"]
    assert {each["file"].rsplit("_", 2)[1]: each["detail"] for each in found} == {
        "model": "",
        "optim": "its values were not scanned",
    }


def test_a_pickled_module_is_named_as_unchecked(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    assert "unchecked   the object that holds the tensors" in str(scan(tmp_path / "module.pt"))
