"""`rxhash hash`, `verify`, `diff` and `sum`."""

import hashlib
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import VECTORS, cli, python, save, sparse_file, weights

from rxhash import FormatError, digest, sha256_file

A = weights("a", "b\x1b[2J\n")
EMPTY = hashlib.sha256().hexdigest()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.safetensors", A)
    save(tmp_path / "b.safetensors", A | {"b\x1b[2J\n": A["a"] + 1})


def test_hash_goes_on_past_a_bad_source():
    done = cli("hash", "nowhere", "a.safetensors")
    assert (done.returncode, done.stdout) == (2, f"{digest(A)}  a.safetensors\n")
    assert done.stderr == "rxhash: error: nowhere: No such file or directory. Check the path.\n"


def test_hash_as_json_and_with_tensors():
    lines = cli("hash", "--json", "--scheme=flat", "a.safetensors", "b.safetensors").stdout.splitlines()
    assert [json.loads(line)["digest"] for line in lines] == [
        digest(f"{n}.safetensors", scheme="flat").digest for n in "ab"
    ]
    lines = cli("hash", "--tensors", "a.safetensors").stdout.splitlines()
    assert len(lines) == 3
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("arguments", ["--help", "-h", "--version", "tokens --help", "hash -h"])
def test_help_and_the_version_are_a_success(arguments):
    done = cli(*arguments.split())
    assert (done.returncode, "rxhash" in done.stdout) == (0, True)


def test_exit_codes():
    assert cli("hash", "a.safetensors", "-o", "m.json").returncode == 0
    for expected in ("m.json", "a.safetensors", str(digest(A))):
        for source, code in (("a.safetensors", 0), ("b.safetensors", 1), ("c.safetensors", 2)):
            done = cli("verify", source, "--against", expected, "--json")
            assert done.returncode == code
            assert code == 2 or json.loads(done.stdout)["identical"] == (code == 0)
    done = cli("diff", "m.json", "b.safetensors")
    assert done.returncode == 1
    assert "\x1b" not in done.stdout
    assert cli("diff", "m.json", "b.safetensors", "--allow", "missing,changed:b*").returncode == 0
    assert cli("diff", "m.json").returncode == cli().returncode == 2


def test_a_manifest_never_replaces_weights():
    assert cli("hash", "a.safetensors", "-o", "b.safetensors").returncode == 2
    assert digest("b.safetensors").tensors.keys() == A.keys()


def test_a_closed_pipe_is_not_a_mismatch():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run(
        [sys.executable, "-m", "rxhash", "hash", "a.safetensors"], stdout=write, stderr=subprocess.PIPE
    )
    os.close(write)
    assert (done.returncode, done.stderr) == (2, b"")


def test_long_work_shows_a_bar_on_a_terminal(tmp_path):
    path, (ours, theirs) = sparse_file(tmp_path / "big.safetensors", 1 << 42), pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "rxhash", "hash", path],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        # A job that a script starts with & inherits an ignored SIGINT, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            seen, deadline = b"", time.monotonic() + 60
            while b"/4.4 TB" not in seen:
                assert time.monotonic() < deadline, seen
                seen += os.read(ours, 4096) if select.select([ours], [], [], 1)[0] else b""
            child.send_signal(signal.SIGINT)
            assert (child.wait(30), child.stdout.read()) == (130, b"")
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("verify a.safetensors --against a.safetensors 2>&-", 0),
        ("verify a.safetensors --against a.safetensors <&- >&- 2>&-", 0),
        ("verify a.safetensors --against b.safetensors <&- >&- 2>&-", 1),
        ("verify a.safetensors --against a.safetensors >/dev/full 2>/dev/full", 2),
        (f"verify a.safetensors --against tree:{'0' * 64} >/dev/full", 2),
        ("hash --lenient padded.safetensors 2>/dev/full", 0),
        ("diff nope nope 2>/dev/full", 2),
        ("diff nope nope 2>&-", 2),
        ("diff nope 2>/dev/full", 2),
        ("hash a.safetensors nope >/dev/full", 2),
        ("--version >/dev/full", 2),
        ("--help >/dev/full", 2),
        ("sum a.safetensors >&-", 0),
        ("sum <&-", 2),
        ("sum -c <&-", 2),
        ("sum a.safetensors /dev/stdin <&-", 2),
    ],
)
def test_a_stream_that_is_closed_or_full_never_means_different(tmp_path, command, code):
    (tmp_path / "padded.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes() + b"\0")
    done = subprocess.run(["sh", "-c", f'"$0" -m rxhash {command}', sys.executable], capture_output=True)
    assert done.returncode == code
    assert b"Traceback" not in done.stderr
    assert b"rxhash: " not in done.stdout


@pytest.mark.parametrize(
    "arguments",
    [["diff", "a", "b", "{}"], ["{}"], ["hash", "--{}"], ["hash", "--scheme", "{}"], ["sum", "{}"]],
    ids=str,
)
def test_a_name_in_an_error_stays_on_its_line(arguments):
    done = cli(*(each.format("x\nIDENTICAL\x1b[2J") for each in arguments))
    assert done.returncode == 2
    assert "x\\nIDENTICAL\\x1b[2J" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize("arguments", [["sum"], ["sum", "-c"], ["parity", "pipe"]], ids=" ".join)
def test_a_named_pipe_with_no_writer(arguments):
    os.mkfifo("pipe")
    done = cli(*arguments, "pipe", timeout=60)
    assert (done.returncode, "no writer" in done.stderr) == (2, True)


def test_a_pipe_loses_no_byte():
    content = os.urandom(300_000)
    done = cli("sum", "/dev/stdin", input=content, text=False)
    assert done.stdout.split()[0].decode() == hashlib.sha256(content).hexdigest()


ODD_NAMES = [
    "plain",
    "two  spaces ",
    " lead",
    "new\nline",
    "back\\slash",
    "cr\r",
    "*star",
    "é",
    os.fsdecode(b"\xff"),
    "#hash",
]


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs GNU sha256sum")
def test_sum_and_sha256sum_read_each_other(tmp_path):
    for size, name in enumerate(ODD_NAMES):
        (tmp_path / name).write_bytes(os.urandom(size * 100_000))
    ours = cli("sum", *ODD_NAMES, text=False).stdout
    assert subprocess.run(["sha256sum", "--strict", "-c"], input=ours, capture_output=True).returncode == 0
    assert ours == subprocess.check_output(["sha256sum", *ODD_NAMES])
    for flag in ("--text", "--binary", "--tag"):
        done = cli("sum", "-c", input=subprocess.check_output(["sha256sum", flag, *ODD_NAMES]), text=False)
        assert (done.returncode, done.stdout.count(b": OK\n")) == (0, len(ODD_NAMES))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_save_it(tmp_path, encoding):
    (tmp_path / "f").write_bytes(b"abc")
    line = f"{hashlib.sha256(b'abc').hexdigest().upper()}  f"
    (tmp_path / "list").write_bytes(f"# made by hand\r\n\r\n{line} \r\n \r\n".encode(encoding))
    assert cli("sum", "-c", "list").stdout == "f: OK\n"


@pytest.mark.parametrize(
    ("text", "code", "says"),
    [
        ("0" * 64 + "  a.safetensors", 1, "a.safetensors: FAILED"),
        ("0" * 64 + "  gone", 2, "gone: FAILED open or read"),
        ("0" * 63 + "  a.safetensors", 2, "line 1"),
        ("\n", 2, "names no files"),
        (f"{EMPTY}  /dev/null\n#N/A  a.safetensors", 2, "line 2"),
        (f"{EMPTY}  /dev/null\n# old line ends\r{'0' * 64}  a.safetensors\n", 2, "line 2"),
        (f"{EMPTY}  -", 2, "only once"),
    ],
)
def test_a_check_that_fails(text, code, says):
    done = cli("sum", "-c", "-", input=text)
    assert done.returncode == code
    assert says in done.stdout + done.stderr


def test_sum_of_standard_input_and_a_folder():
    done = cli("sum", "--json", ".", "-", input="abc")
    folder, piped = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, folder["file"], folder["passed"]) == (2, ".", False)
    assert piped == {"file": "-", "sha256": hashlib.sha256(b"abc").hexdigest()}


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", "none", "--against", "none"],
        ["verify", "a.safetensors"],
        ["hash", "none"],
        ["hash", "--no-such-flag"],
        ["tokens", "digest", "none.npy"],
        ["sum", "-c", "-"],
        ["no-such-command"],
    ],
)
def test_with_json_an_error_is_one_object(arguments):
    done = cli(*arguments, "--json", input=f"{EMPTY}  none\n")
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["passed"]) == (2, False)
    assert printed["error"]
    assert printed["error"] in done.stderr


def test_no_name_acts_on_a_terminal():
    name = "a\x1b[2J\x07\x9b"
    Path(name).touch()
    Path("list").write_bytes(cli("sum", name, text=False).stdout)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        for arguments, status in (["sum", name], 0), (["sum", "-c", "list"], 0), (["hash", name], 2):
            done = subprocess.run(
                [sys.executable, "-m", "rxhash", *arguments], stdout=terminal, stderr=terminal
            )
            assert done.returncode == status
            shown = screen.read(4096).decode()
            assert r"a\x1b[2J\x07\x9b" in shown
            assert "".join(shown.splitlines()).isprintable()


@pytest.mark.parametrize("command", ["hash", "sum", "scan"])
def test_a_url_that_went_through_path_keeps_its_secrets(command):
    done = cli(command, Path("https://me:SECRET@127.0.0.1/m.safetensors?sig=SECRET"), "--json")
    assert done.returncode == 2
    assert "SECRET" not in done.stdout + done.stderr


def test_hashing_safetensors_loads_no_heavy_module():
    code = f"""
import atexit, sys, rxhash._cli
heavy = {{"numpy", "torch", "hashlib", "ssl", "logging", "zipfile", "tarfile"}}
atexit.register(lambda: print(heavy & set(sys.modules)))
sys.argv[1:] = ["hash", {str(VECTORS / "mixed.safetensors")!r}]
rxhash._cli.main()
"""
    assert python("-c", code).stdout.splitlines()[1:] == ["set()"]


def test_a_url_that_went_through_path_keeps_its_secrets_in_python():
    with pytest.raises((OSError, FormatError)) as caught:
        sha256_file(Path("https://me:SECRET@127.0.0.1/m.safetensors?sig=SECRET"))
    assert "SECRET" not in str(caught.value)
