"""The quick ways through torch's files give what the general ones give."""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import rxhash
from rxhash import _native
from rxhash._formats.unpickling import allow_list
from rxhash._io import zips
from rxhash._tensor.base import BytesTensor
from rxhash._tensor.mosaic import Mosaic, Tile


def weights() -> dict[str, torch.Tensor]:
    state, block = torch.nn.BatchNorm1d(3).state_dict(), torch.arange(24.0).view(4, 6)
    state.update(a=block, tied=block.detach(), same=block, row=block[2], flat=block.view(-1))
    state.update(half=block.bfloat16(), mask=block > 3, complex=block.cfloat())
    return state


def is_read_quickly(path: Path) -> bool:
    file = _native.File(str(path))
    return bool(allow_list.plain_state_dict(file, zips.members_of(file, ""), ""))


@pytest.mark.parametrize("scheme", ["tree", "strict"])
def test_a_plain_state_dict_reads_as_through_the_general_reader(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, scheme: str
) -> None:
    torch.save(weights(), path := tmp_path / "Model.pt")
    assert is_read_quickly(path)
    rxhash.digest(path, scheme=scheme).save(quick := tmp_path / "quick.json")
    monkeypatch.setattr(allow_list, "plain_state_dict", lambda *_: None)
    rxhash.digest(path, scheme=scheme).save(general := tmp_path / "general.json")
    assert quick.read_text() == general.read_text()


@pytest.mark.parametrize(
    "odd",
    [torch.ones(2, 3).T, torch.ones(2, dtype=torch.cfloat).conj(), torch.ones(0), 7, {"x": torch.ones(1)}],
)
def test_anything_else_is_left_to_the_general_reader(tmp_path: Path, odd: object) -> None:
    torch.save(state := weights() | {"odd": odd}, path := tmp_path / "model.pt")
    assert not is_read_quickly(path)
    assert rxhash.digest(path).digest == rxhash.digest(state).digest


@pytest.mark.parametrize("form", ["as saved", "comment", "64 bits"])
def test_the_directory_reads_as_through_zipfile(tmp_path, monkeypatch, form):
    path = tmp_path / "model.pt"
    torch.save(weights(), path)
    if form == "64 bits":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 20)
    if form != "as saved":
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = b"note" * 100
    with zipfile.ZipFile(path) as archive:
        listed = [tuple(getattr(each, key) for key in zips.Member._fields) for each in archive.infolist()]
    assert zips.members_of(_native.File(str(path)), "") == listed
    assert rxhash.digest(path) == rxhash.digest(torch.load(path))


@pytest.mark.parametrize("claim", [b"r\xff\xff\xff\x7f", b"X\xff\xff\xff\x7f", b"p2000000000\n"])
@pytest.mark.parametrize("before", [0, 127, 128, 1000])
def test_a_huge_claim_is_found_after_any_run(claim: bytes, before: int) -> None:
    start = b"\x80\2" + b"X\1\0\0\0.K." * before + b"N"
    allow_list.check_claims(start + b".")
    with pytest.raises((pickle.UnpicklingError, ValueError)):
        allow_list.check_claims(start + claim + b".")


def test_a_distributed_checkpoint_is_not_staged(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    state = {"a": torch.arange(24.0).view(4, 6), "b": torch.tensor(3)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    monkeypatch.setattr(Mosaic, "read", None)
    assert rxhash.digest(tmp_path).digest == rxhash.digest(state).digest


def test_only_a_range_inside_one_run_has_a_span() -> None:
    def halves(*tiles: Tile) -> Mosaic:
        parts = zip(tiles, (b"abcd", b"efgh"), strict=True)
        stored = [(tile, BytesTensor("", "U8", tile.sizes, memoryview(data), False)) for tile, data in parts]
        return Mosaic("", "U8", (2, 4), 8, stored)

    rows = halves(Tile((0, 0), (1, 4)), Tile((1, 0), (1, 4)))
    assert (rows.span(1, 4), rows.span(5, 7), rows.span(3, 5)) == (b"bcd", b"fg", None)
    assert halves(Tile((0, 0), (2, 2)), Tile((0, 2), (2, 2))).span(0, 4) is None
