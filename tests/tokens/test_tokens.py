"""Token digests and windows."""

import hashlib
import json
import os
import pickle

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import EXPECTED, FROZEN, ROOT, SMOL, VECTORS, cli, extra_memory

from rxhash import FormatError, MismatchError, token_digest, tokens
from rxhash._tokens import windows
from rxhash._tokens.windows import read_starts

CORPUS, LEGACY = VECTORS / "tokens.npy", VECTORS / "windows-legacy.json"
IDS, OLD = np.load(CORPUS), json.loads(LEGACY.read_text())
INTEGERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]


def sha256(ids):
    return hashlib.sha256(np.asarray(ids).astype("<i8").tobytes()).hexdigest()


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_digest_however_the_ids_are_stored():
    ids, padded = torch.tensor([1, 2, 3]), torch.tensor([1, 0, 2, 0, 3])
    sources = [
        [1, 2, 3],
        range(1, 4),
        [[1], [2], [3]],
        list(ids),
        [np.uint8(1), 2, 3],
        np.array([1, 2, 3], ">u2"),
    ]
    sources += [np.array([1, 2, 3], dtype) for dtype in INTEGERS] + [
        ids.to(getattr(torch, dtype)) for dtype in INTEGERS
    ]
    torch.save(ids, "plain.pt")
    torch.save(torch.arange(9)[1:4], "view.pt")
    torch.save({"ids": padded[::2]}, "strided.pt", pickle_protocol=3)
    torch.save(ids, "old.bin", _use_new_zipfile_serialization=False)
    np.save("ids.npy", ids.short().numpy())
    safetensors.numpy.save_file({"ids": ids.int().numpy()}, "ids.safetensors")
    assert {token_digest(source) for source in sources + os.listdir()} == {EXPECTED["token_digest"]["digest"]}


def test_raw_files_need_a_dtype():
    np.array([0x4B50, 0x0403, 7], "<u2").tofile("train.bin")  # It starts as a zip archive does.
    assert (
        cli("tokens", "digest", "train.bin", "--dtype", "uint16").stdout
        == f"{sha256([0x4B50, 0x0403, 7])}  train.bin\n"
    )
    for dtype, says in ((None, "--dtype"), ("int32", "whole number"), ("float16", "integer")):
        with pytest.raises(FormatError, match=says):
            token_digest("train.bin", dtype=dtype)


@pytest.mark.parametrize(
    "ids",
    [
        [1.0],
        [1, True],
        ["1"],
        "123",
        b"123",
        [],
        [2**63],
        [[1], [2, 3]],
        [None],
        np.ones(2),
        np.ones(2, bool),
        np.array([2**63], np.uint64),
        [np.array([2**63], np.uint64)],
        torch.ones(2),
        {1: 2},
    ],
    ids=repr,
)
def test_what_is_no_id_is_never_truncated(ids):
    with pytest.raises(FormatError):
        token_digest(ids)


@given(st.sampled_from(INTEGERS), st.sampled_from([1, 7, 8, 1023, 1024, 1025, 70_000]), st.integers(1, 40))
def test_windows_against_hashlib(kernel, dtype, length, count):
    rng, limits = np.random.default_rng(length), np.iinfo(dtype)
    ids = rng.integers(limits.min, min(limits.max, 2**63 - 1), length + 99, dtype)
    starts = rng.integers(100, size=count)
    np.save("ids.npy", ids)
    for source in (ids, "ids.npy", np.repeat(ids, 2)[::2]):
        assert tokens.window_digests(source, starts, length) == [
            sha256(ids[at : at + length]) for at in starts
        ]
    assert token_digest(ids) == sha256(ids)


def test_a_corpus_is_not_loaded():
    with open("big.bin", "wb") as file:
        file.truncate(200_000_000)
    assert extra_memory("from rxhash import token_digest", "token_digest('big.bin', dtype='uint16')") < 20


@pytest.mark.parametrize(
    ("start", "says"),
    [(5, "5 is listed twice"), (5873, "start 5873"), (-1, "start -1"), (1.5, r"1\.5"), (True, "True")],
)
def test_each_bad_start_is_named(start, says):
    with pytest.raises(FormatError, match=f"'held'.*{says}"):
        tokens.pin(IDS, {"held": [5, start]}, 128)


def test_pin_agrees_with_the_older_manifest_and_the_frozen_one(tmp_path):
    manifest = tokens.pin(CORPUS, {name: OLD[f"{name}_starts"] for name in ("training", "heldout")}, 128)
    older = tokens.WindowManifest.load(LEGACY)
    assert manifest.corpus_sha256 == older.corpus_sha256
    for name, split in manifest.splits.items():
        assert (split.sha256, split.windows) == (older.splits[name].sha256, older.splits[name].windows)
    manifest.save("m.json")
    assert (tmp_path / "m.json").read_bytes() == (FROZEN / "windows-1.json").read_bytes()
    assert (
        tokens.WindowManifest.load(FROZEN / "windows-1.json")
        == manifest
        == pickle.loads(pickle.dumps(manifest))
    )


def test_overlap():
    overlap = tokens.pin(IDS, {"a": [20, 0, 6], "b": [25, 100], "c": [200]}, 10).overlap
    assert overlap["within"] == {"a": 4, "b": 0, "c": 0}
    assert [(each["splits"], each["tokens"]) for each in overlap["between"]] == [
        (["a", "b"], 5),
        (["a", "c"], 0),
        (["b", "c"], 0),
    ]


def flipped(position):
    ids = IDS.copy()
    ids[position] ^= 1
    return ids


@pytest.mark.parametrize(
    ("ids", "dropped", "says"),
    [
        (flipped(1030), (), "corpus differs.*\nWindow 2 of 'training', at start 1024"),
        (flipped(200), (), "corpus differs.*\n.*intact"),
        (IDS[:-1], (), "5,999 tokens.*\nWindow 4.*past the corpus"),
        (flipped(1030), ("dataset",), "^Window 2"),
        (flipped(1030), ("dataset", "training_windows"), "can't say which"),
    ],
    ids=range(5),
)
def test_a_failure_names_its_cause(ids, dropped, says):
    with pytest.raises(MismatchError, match=says):
        tokens.rebuild(ids, {key: value for key, value in OLD.items() if key not in dropped})


@pytest.mark.parametrize(
    "change",
    [
        {"seqlen": 0},
        {"training_window_count": 4},
        {"training_starts": [0, 0, 1, 2, 3]},
        {"training_windows": [1]},
        {"training_tokens_sha256_int64le": "x"},
        {"format": "rxhash-windows", "version": 2},
    ],
    ids=str,
)
def test_a_damaged_manifest(change):
    with pytest.raises(FormatError):
        tokens.verify(IDS, OLD | change)


@pytest.mark.parametrize("name", ["out.pt", "out.npy", "out.safetensors"])
def test_rebuild(name, tmp_path):
    digest = hashlib.sha256(LEGACY.read_bytes()).hexdigest()
    command = [
        "tokens",
        "rebuild",
        CORPUS,
        "--manifest",
        LEGACY,
        "--out",
        name,
        "--json",
        "--manifest-sha256",
    ]
    assert (cli(*command, "0" * 64).returncode, os.listdir()) == (1, [])
    assert json.loads(cli(*command, digest.upper()).stdout) == {
        "windows": 5,
        "tokens": 640,
        "content_sha256": OLD["training_tokens_sha256_int64le"],
        "file_sha256": hashlib.sha256((tmp_path / name).read_bytes()).hexdigest(),
        "historical_file_sha256": OLD["training_tokens_file_sha256"],
        "identical_file": name == "out.pt",
    }
    load = {"pt": lambda path: torch.load(path).numpy(), "npy": np.load}.get(
        name[4:], lambda path: safetensors.numpy.load_file(path)["tokens"]
    )
    np.testing.assert_array_equal(
        load(name),
        np.stack([IDS[at : at + 128] for at in OLD["training_starts"]]).astype(np.int64),
        strict=True,
    )
    assert (cli(*command, digest).returncode, os.listdir()) == (2, [name])


def test_a_write_that_goes_wrong_leaves_no_file(monkeypatch):
    monkeypatch.setitem(windows._WRITERS, ".npy", lambda windows, file: np.save(file, windows + 1))
    with pytest.raises(FormatError, match="read back"):
        windows.write_windows(np.ones((2, 2), np.int64), "out.npy", sha256([1] * 4))
    assert not os.listdir()


def test_the_real_size(tmp_path):
    ids = np.random.default_rng(0).integers(32_000, size=2_500_000, dtype=np.uint16)
    ids.tofile("train.bin")
    source = ["train.bin", "--dtype", "uint16"]
    assert cli("tokens", "pin", *source, "--length", 2048, "--count", 448, "-o", "m.json").returncode == 0
    assert cli("tokens", "rebuild", *source, "--manifest", "m.json", "--out", "w.npy").returncode == 0
    starts = tokens.WindowManifest.load("m.json").splits["training"].starts
    assert (len(starts), starts[0], starts[-1]) == (448, 0, 2_500_000 - 2048)
    assert (np.load("w.npy") == ids[np.add.outer(starts, np.arange(2048))]).all()


def test_starts_from_files(tmp_path):
    (tmp_path / "a.txt").write_text("# starts\r\n0, 64\r\n\r\n1024\r\n", "utf-8-sig")
    (tmp_path / "b.json").write_text("[100]")
    done = cli(
        "tokens",
        "pin",
        CORPUS,
        "--length",
        128,
        "--starts",
        "a.txt",
        "--starts",
        "held=b.json",
        "-o",
        "m.json",
    )
    assert "training and held overlap by 92 tokens" in done.stdout
    assert cli("tokens", "verify", CORPUS, "--manifest", "m.json").stdout.startswith("IDENTICAL")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        *((f"0\n{error}\n128", 2) for error in ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#WERT!")),
        ('0\n64,"#N/A",128', 2),
        ("#N/A 64\n128", 1),
        ("512\n1,024", 2),
        ("512\n1 024", 2),
        ("512\n5\u00a0872", 2),
        ("512,0\n640,0", 1),
        (",0\n0,512", 1),
    ],
)
def test_a_starts_file_from_a_spreadsheet(tmp_path, text, line):
    (tmp_path / "s.txt").write_text(text, "utf-8")
    with pytest.raises(FormatError, match=rf"s\.txt, line {line}:"):
        read_starts("s.txt")


@pytest.mark.parametrize("index", [[0, 1, 2], [1, 2, 3], [2, 0, 1], [3, 17, 40]], ids=str)
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("separator", ",;\t ")
def test_the_index_column_of_pandas(index, header, separator):
    for name in (None, "start"):
        pandas.Series([64, 2000, 4096], index, name=name).to_csv("s.csv", header=header, sep=separator)
        with pytest.raises(FormatError, match=r"s\.csv, line [12]:"):
            read_starts("s.csv")


@pytest.mark.parametrize(
    "text",
    [
        "0 64 1024 2048",
        "0,64,1024,2048\n",
        "0, 64\n1024, 2048",
        "0\n64; 1024; 2048",
        ",0\n,64\n,1024\n,2048",
        "#starts\n#####\n#NOTE! keep these\n# N/A\n0 #first\n64\n#512\n1024\n2048",
    ],
)
def test_comments_and_plain_lists_of_starts(tmp_path, text):
    (tmp_path / "s.txt").write_text(text)
    assert read_starts("s.txt") == [0, 64, 1024, 2048]


def test_ids_are_not_guessed_beside_a_list():
    torch.save({"mask": torch.ones(3, dtype=torch.int64), "input_ids": [5, 6, 7]}, "list.pt")
    with pytest.raises(FormatError, match=r"input_ids.*--key"):
        token_digest("list.pt")
    torch.save({"ids": torch.tensor([5, 6, 7]), "seqlen": 3}, "note.pt")
    with pytest.warns(UserWarning, match="seqlen"):
        assert token_digest("note.pt") == sha256([5, 6, 7])


def test_no_part_of_an_older_manifest_is_dropped_in_silence(tmp_path):
    def without(*keys):
        return {key: value for key, value in OLD.items() if key not in keys}

    with pytest.raises(FormatError, match="training"):
        tokens.verify(IDS, without("training_tokens_sha256_int64le", "training_window_count"))
    with pytest.warns(UserWarning, match="no starts for 'heldout'"):
        tokens.verify(IDS, without("heldout_starts"))
    (tmp_path / "m.json").write_text(json.dumps(without("dataset")))
    assert (
        "Not compared: the tokens outside" in cli("tokens", "verify", CORPUS, "--manifest", "m.json").stdout
    )
    with pytest.raises(FormatError, match="check of nothing"):
        tokens.verify(IDS, tokens.WindowManifest(8, {}, None, None, {}))


ROWS = [row for row in (ROOT / "LICENSE").read_text().split("\n\n") if row.strip()] + ["Zoë\u2028naïve 😀"]


def train_sentencepiece(name, size):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(ROWS), model_prefix=name, vocab_size=size, minloglevel=2
    )
    return f"{name}.model"


def text_files(tmp_path):
    (tmp_path / "t.txt").write_text("\n\n".join(ROWS), "utf-8-sig", newline="\r\n")
    (tmp_path / "t.jsonl").write_text(
        "".join(json.dumps({"text": row}, ensure_ascii=False) + "\n\n" for row in ROWS), "utf-8"
    )
    pyarrow.parquet.write_table(
        pyarrow.table({"id": range(len(ROWS)), "text": ROWS}), "t.parquet", row_group_size=5
    )
    return "t.txt", "t.jsonl", "t.parquet"


def test_sentencepiece_and_a_tokenizer_that_drifts(tmp_path):
    model, text = train_sentencepiece("old", 300), "\n\n".join(ROWS)
    (manifest,) = {repr(tokens.pin(file, [0, 900], 64, tokenizer=model)) for file in text_files(tmp_path)}
    assert sha256(sentencepiece.SentencePieceProcessor(model).encode(text)) in manifest
    assert hashlib.sha256(text.encode()).hexdigest() in manifest
    assert hashlib.sha256((tmp_path / model).read_bytes()).hexdigest() in manifest
    pinned = tokens.pin("t.jsonl", [0, 900], 64, tokenizer=model, separator=" | ")
    tokens.verify("t.parquet", pinned, tokenizer=model)
    with pytest.raises(MismatchError, match=r"(?s)^The tokenizer differs.*corpus differs.*Window 0"):
        tokens.verify("t.jsonl", pinned, tokenizer=train_sentencepiece("new", 310))
    with pytest.raises(MismatchError, match=r"^The text differs"):
        tokens.verify("t.txt", pinned, tokenizer=model)
    for options, says in (
        ({"field": "id"}, "row 1"),
        ({"field": "body"}, "--field"),
        ({"tokenizer": "t.txt"}, "can't be used"),
    ):
        with pytest.raises(FormatError, match=says):
            tokens.pin("t.parquet", [0], 1, **{"tokenizer": model} | options)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", [SMOL, "sentence-transformers/all-MiniLM-L6-v2"], ids=["plain", "truncates and adds tokens"]
)
def test_a_hugging_face_tokenizer(hub_model, tmp_path, name):
    from transformers import PreTrainedTokenizerFast

    folder = hub_model(name)
    expected = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))(
        "\n\n".join(ROWS), add_special_tokens=False
    ).input_ids
    for tokenizer in (folder, name):
        assert tokens.pin(text_files(tmp_path)[1], [0], 8, tokenizer=tokenizer).corpus_sha256 == sha256(
            expected
        )
