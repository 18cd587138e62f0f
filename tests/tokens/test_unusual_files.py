"""Token files that must not be read as they were asked to be."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import rxhash


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.json", b"[1, 2]"), ("a.txt", b"1 2\n"), ("a.bin.gz", gzip.compress(bytes(8), mtime=0))],
)
def test_encoded_ids_are_not_read_as_raw(tmp_path: Path, name: str, data: bytes) -> None:
    (tmp_path / name).write_bytes(data)
    with pytest.raises(rxhash.FormatError, match=r"not (raw|the) ids"):
        rxhash.token_digest(tmp_path / name, dtype="uint8")
    (tmp_path / "a.bin").write_bytes(data)
    assert rxhash.token_digest(tmp_path / "a.bin", dtype="uint8") == rxhash.token_digest(list(data))


def test_a_key_for_an_array_with_no_name(tmp_path: Path) -> None:
    np.save(tmp_path / "a.npy", np.arange(4))
    with pytest.raises(rxhash.FormatError, match="Leave out key="):
        rxhash.token_digest(tmp_path / "a.npy", key="ids")
