"""`rxhash sum --kind` gives what llama.cpp and Civitai give."""

import json

import pytest
from support import VECTORS, cli

GGUF, LORA = VECTORS / "gguf", VECTORS / "kohya/lora.safetensors"
RECORDED = json.loads((GGUF / "expected.json").read_text())["gguf"]
HASHES = {
    GGUF / name: each["gguf_hash_sha256"] for name, each in RECORDED.items() if "gguf_hash_sha256" in each
}
CASES = [
    ("gguf", GGUF / "align256.gguf", HASHES[GGUF / "align256.gguf"]),
    ("gguf", GGUF / "llama-q8_0.gguf", (GGUF / "llama-q8_0.sha256.txt").read_text().split()[-2]),
    ("autov2", LORA, "8EB385CC56"),
    ("autov3", LORA, "1395785AC72D"),
]


def test_every_file_that_llama_cpp_hashed():
    paths = [path for path in HASHES if "00001-of" not in path.name]  # That part has no tensors.
    done = cli("sum", "--kind", "gguf", *paths)
    assert done.stdout.splitlines() == [f"{HASHES[path]}  {path}" for path in paths]
    assert "its hash covers no other part" in done.stderr


@pytest.mark.parametrize(("kind", "path", "expected"), CASES)
def test_a_file_a_pipe_and_a_url(store, kind, path, expected):
    url = store.put("download", path.read_bytes())
    done = cli("sum", "--kind", kind, "--json", path, "-", url, input=path.read_bytes(), text=False)
    assert [json.loads(line)[kind] for line in done.stdout.splitlines()] == [expected] * 3
    assert b"SECRET" not in done.stdout


@pytest.mark.parametrize(("kind", "path", "expected"), CASES[1:])
def test_a_list_is_checked_in_either_case(kind, path, expected):
    listing = f"{expected.swapcase()}  {path}\n{expected[::-1]}  {path}\n"
    done = cli("sum", "--kind", kind, "-c", input=listing)
    assert (done.returncode, done.stdout) == (1, f"{path}: OK\n{path}: FAILED\n")


def test_a_list_of_another_kind_is_refused():
    done = cli("sum", "-c", input=f"8EB385CC56  {LORA}\n")
    assert (done.returncode, "pass --kind autov2" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("kind", "path", "length", "cause"),
    [
        ("gguf", LORA, None, "not a GGUF file"),
        ("gguf", GGUF / "big-endian.gguf", None, "a big-endian GGUF"),
        ("gguf", GGUF / "mixtral-split-00001-of-00004.gguf", None, "no tensor data"),
        ("gguf", GGUF / "llama-q8_0.gguf", -100, "truncated"),
        ("autov3", GGUF / "plain.gguf", None, "not a safetensors file"),
        ("autov3", LORA, -1, "truncated"),
        ("autov3", LORA, 50, "truncated"),
    ],
)
def test_a_wrong_or_cut_file_has_no_hash(tmp_path, kind, path, length, cause):
    (copy := tmp_path / "file").write_bytes(data := path.read_bytes()[:length])
    done = cli("sum", "--kind", kind, copy, "-", input=data, text=False)
    assert (done.returncode, done.stdout, done.stderr.decode().count(cause)) == (2, b"", 2)


@pytest.mark.parametrize("kind", ["sha256", "autov2"])
def test_a_pointer_is_hashed_with_a_warning(tmp_path, kind):
    (path := tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    done = cli("sum", "--kind", kind, path, LORA)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 2)
    assert done.stderr.count("Git LFS pointer") == 1
