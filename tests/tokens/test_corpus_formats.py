"""Ids in Parquet and Arrow columns, in Megatron's pair of files, and in raw files of a doubtful dtype."""

import json
import pickle
import struct
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from safetensors.numpy import save
from support import tar_of

from rxhash import FormatError, token_digest, tokens

ROWS = [[1, 2, 3], [], [60000, 5], [6]]
FLAT = [each for row in ROWS for each in row]
IDS = np.random.default_rng(0).integers(0, 50_000, 4096)


def write(path, kind, **columns):
    table = pa.table(columns)
    if kind == "parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=3)
    else:
        with getattr(pa.ipc, f"new_{kind}")(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return path


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_a_column_is_read_by_its_key_and_never_as_raw_bytes(tmp_path, kind):
    path = write(tmp_path / "ids.bin", kind, ids=ROWS, row=range(4), text=list("abcd"), gaps=[[1, None]] * 4)
    assert token_digest(path, key="ids") == token_digest(FLAT)
    assert token_digest(path, key="row") == token_digest(range(4))
    assert tokens.rebuild(path, tokens.pin(FLAT, [2], 3), key="ids").tolist() == [[3, 60000, 5]]
    for options, says in (
        ({}, "--key"),
        ({"dtype": "uint8"}, "--key"),
        ({"key": "nope"}, "'ids', 'row'"),
        ({"key": "text"}, "--tokenizer"),
        ({"key": "gaps"}, "null"),
    ):
        with pytest.raises(FormatError, match=says) as caught:
            token_digest(path, **options)
        assert "--dtype" not in str(caught.value)
    with pytest.raises(FormatError, match="Leave out --dtype"):
        token_digest(path, key="ids", dtype="uint16")
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(FormatError, match="again"):
        token_digest(path, key="ids", dtype="int64")


@pytest.mark.parametrize(
    "column",
    [
        pa.array(ROWS, pa.large_list(pa.uint16())),
        pa.array([FLAT[:3], FLAT[3:]], pa.list_(pa.int32(), 3)),
        pa.array([ROWS[:2], ROWS[2:]]),
        pa.array(FLAT).dictionary_encode(),
    ],
)
def test_a_lone_column_of_any_layout_needs_no_key(tmp_path, column):
    assert token_digest(write(tmp_path / "a.arrow", "stream", ids=column)) == token_digest(FLAT)


def test_a_saved_dataset_is_read_in_the_order_of_its_state(tmp_path):
    with pytest.raises(FormatError, match="no saved dataset"):
        token_digest(tmp_path)
    files = [
        write(tmp_path / "b.arrow", "stream", ids=ROWS[:2]),
        write(tmp_path / "a.arrow", "stream", ids=ROWS[2:]),
    ]
    (tmp_path / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": each.name} for each in files]})
    )
    assert token_digest(tmp_path) == token_digest(FLAT)
    files[0].write_bytes(2 * files[0].read_bytes())
    with pytest.raises(FormatError, match="more follows"):
        token_digest(tmp_path)


def megatron(folder, dtype, code, modes=b""):
    lengths = np.array([len(row) for row in ROWS], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 4, 5)
    (folder / "a.idx").write_bytes(
        header + bytes(lengths) + bytes(offsets) + bytes(np.arange(5, dtype="<i8")) + modes
    )
    np.array(FLAT, dtype).tofile(folder / "a.bin")
    return folder / "a.bin", folder / "a.idx"


@pytest.mark.parametrize(("dtype", "code", "modes"), [("uint16", 8, b""), ("int32", 4, bytes(4))])
def test_megatrons_index_gives_the_dtype(tmp_path, dtype, code, modes):
    data, index = megatron(tmp_path, dtype, code, modes)
    assert token_digest(data) == token_digest(data, dtype=dtype) == token_digest(FLAT)
    with pytest.raises(FormatError, match="Megatron index beside it says"):
        token_digest(data, dtype="uint32")
    with pytest.raises(FormatError, match=r"Give the \.bin"):
        token_digest(index, dtype="uint8")
    for path, says in ((data, "lists 6 ids"), (index, "cut short or damaged")):
        path.write_bytes(path.read_bytes()[:-8])
        with pytest.raises(FormatError, match=says):
            token_digest(data)


def test_raw_ids_may_be_named_npy(tmp_path):
    IDS.astype("<u2").tofile(path := tmp_path / "part-0.npy")
    assert token_digest(path, dtype="uint16") == token_digest(IDS)
    with pytest.raises(FormatError, match=r"no NumPy header.*--dtype"):
        token_digest(path)


@pytest.mark.parametrize(
    "content",
    [
        b"version https://git-lfs.github.com/spec/v1\n",
        b"<html><body>Not found</body></html>",
        b"\x89HDF\r\n\x1a\n" + bytes(8),
        pickle.dumps(IDS, 4),
        tar_of({"a": b"12"}),
        save({"ids": IDS}),
    ],
    ids=["lfs", "page", "hdf5", "pickle", "tar", "safetensors"],
)
def test_other_files_are_not_taken_for_raw_ids(tmp_path, content):
    (tmp_path / "a.npy").write_bytes(content)
    with pytest.raises(FormatError):
        token_digest(tmp_path / "a.npy", dtype="uint8")


@pytest.mark.parametrize(
    ("stored", "read"),
    [
        ("uint16", "uint32"),
        ("uint16", "int32"),
        ("uint16", "int64"),
        ("uint16", "int16"),
        ("uint32", "int64"),
        ("uint32", "uint16"),
        ("int64", "uint16"),
    ],
)
def test_a_wrong_dtype_gets_a_warning_that_names_the_right_one(tmp_path, stored, read):
    IDS.astype(stored).tofile(path := tmp_path / "a.bin")
    with pytest.warns(UserWarning, match=f"--dtype {stored}"):
        token_digest(path, dtype=read)
    with pytest.warns(UserWarning, match=f"dtype='{stored}'"):
        token_digest(np.memmap(path, read, "r"))
    with warnings.catch_warnings(action="error"):
        assert token_digest(path, dtype=stored) == token_digest(IDS)


def test_large_vocabularies_labels_and_padding_get_no_warning(tmp_path):
    for ids in (IDS * 5, np.where(IDS < 40_000, -100, IDS), np.where(IDS < 45_000, 0, IDS), IDS * 0, IDS % 2):
        ids.astype("<i4").tofile(tmp_path / "a.bin")
        with warnings.catch_warnings(action="error"):
            assert token_digest(tmp_path / "a.bin", dtype="int32") == token_digest(ids)


@pytest.mark.parametrize(
    "start",
    [
        b"\x80\x02}q",
        b"\x1f\x8b\x08\0",
        b"PK\3\4",
        b'{"',
        b'\x10\0\0\0\0\0\0\0{"abcdefghijklmn',
        b"PAR1\x15\x20",
        b"ARROW1\0\0",
        struct.pack("<3i", -1, 264, 16),
    ],
)
def test_raw_ids_may_begin_as_another_format_does(tmp_path, start):
    (tmp_path / "a.bin").write_bytes(data := start + bytes(IDS.astype("<u2")))
    assert token_digest(tmp_path / "a.bin", dtype="uint16") == token_digest(np.frombuffer(data, "<u2"))


def test_a_name_alone_does_not_overrule_a_dtype(tmp_path):
    ids = IDS | 0x101  # These have no zero byte.
    for name in ("a.txt", "a.arrow"):
        ids.astype("<u2").tofile(tmp_path / name)
    assert token_digest(tmp_path / "a.txt", dtype="uint16") == token_digest(ids)
    with pytest.warns(UserWarning, match="read as raw ids"):
        assert token_digest(tmp_path / "a.arrow", dtype="uint16") == token_digest(ids)
    with pytest.raises(FormatError, match="neither Parquet nor Arrow"):
        token_digest(tmp_path / "a.arrow")


def test_the_bytes_of_a_text_are_ids_only_as_bytes(tmp_path):
    (path := tmp_path / "input.txt").write_bytes(text := b"To be, or not to be\n")
    with pytest.warns(UserWarning, match="each byte"):
        assert token_digest(path, dtype="uint8") == token_digest(list(text))
    with pytest.raises(FormatError, match="--tokenizer"):
        token_digest(path, dtype="uint16")


def test_a_bad_index_only_warns_if_the_dtype_is_given(tmp_path):
    data, index = megatron(tmp_path, "uint16", 8)
    index.write_bytes(index.read_bytes()[:-8])
    with pytest.warns(UserWarning, match="cut short or damaged"):
        assert token_digest(data, dtype="uint16") == token_digest(FLAT)


@pytest.mark.parametrize(
    ("ids", "stored", "read"),
    [
        (IDS % 65, "uint32", "uint16"),
        (IDS % 65, "int64", "int32"),
        (np.where(IDS < 45_000, 0, IDS * 5), "uint32", "uint16"),
        *((np.where(IDS < 20_000, -100, IDS), "int32", read) for read in ("uint16", "uint32", "int64")),
        (IDS % 90 + 32, "uint8", "int32"),
    ],
)
def test_the_warning_knows_small_ids_padding_and_labels(tmp_path, ids, stored, read):
    ids.astype(stored).tofile(path := tmp_path / "a.bin")
    with pytest.warns(UserWarning, match=f"--dtype {stored}"):
        token_digest(path, dtype=read)
    with warnings.catch_warnings(action="error"):
        assert token_digest(path, dtype=stored) == token_digest(ids)
