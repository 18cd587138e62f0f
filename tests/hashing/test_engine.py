"""The engine as a guest in someone's process: threads, forks, interrupts and changing files."""

import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SCHEMES, cli, extra_memory, python, reference_digest, save, sparse_file, weights

import rxhash
from rxhash import FormatError, digest

LARGE = weights(shape=(700, 1000))


def test_several_callers_at_once():
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda scheme: digest(LARGE, scheme=scheme, threads=3).digest, SCHEMES * 8))
    assert found == [reference_digest(scheme, LARGE) for scheme in SCHEMES] * 8


def _in_child():
    return digest(LARGE, threads=3).digest


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_forked_while_the_parent_is_hashing():
    stop = threading.Event()

    def keep_hashing():
        while not stop.is_set():
            _in_child()

    with ThreadPoolExecutor(1) as background:
        background.submit(keep_hashing)
        try:
            for _ in range(5):
                with multiprocessing.get_context("fork").Pool(1) as children:
                    assert children.apply_async(_in_child).get(60) == reference_digest("tree", LARGE)
        finally:
            stop.set()


@pytest.mark.parametrize("scheme", ["tree", "flat"])
def test_ctrl_c_stops_a_job_that_would_take_hours(tmp_path, scheme):
    path = sparse_file(tmp_path / "m.safetensors", 1 << 42)
    code = f"""
import rxhash, signal, threading
# A job that a script starts with & inherits an ignored SIGINT, and Python then leaves it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, print, ["another thread runs meanwhile"], {{"flush": True}}).start()
rxhash.digest({str(path)!r}, scheme={scheme!r})
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            assert b"meanwhile" in child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=30)[1]
        finally:
            child.kill()


def _rewrite(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "shortened": lambda path: os.truncate(path, 1000),
    "lengthened": lambda path: os.truncate(path, 1 << 32),
    "rewritten, with its time put back": _rewrite,
    "replaced": lambda path: sparse_file(path.with_name("new"), 1 << 31).replace(path),
    "removed": os.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("scheme", ["tree", "flat"])
def test_a_file_that_changes_while_it_is_read(tmp_path, change, scheme):
    path, pending = sparse_file(tmp_path / "m.safetensors", 1 << 31), [CHANGES[change]]
    with pytest.raises(FormatError, match=r"m\.safetensors: the file changed"):
        digest(path, scheme=scheme, threads=2, progress=lambda *_: pending and pending.pop()(path))


def test_progress_rises_to_the_total(tmp_path):
    calls = []
    digest(
        sparse_file(tmp_path / "m.safetensors", 1 << 30), threads=1, progress=lambda *call: calls.append(call)
    )
    assert len(calls) > 1
    assert calls == sorted(calls)
    assert calls[-1] == (1 << 30, 1 << 30)


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = sparse_file(tmp_path / "m.safetensors", 1 << 31)
    assert extra_memory("from rxhash import digest", f"digest({str(path)!r}, threads=2)") < 30


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_one_thread_reads_front_to_back_in_large_pieces(tmp_path):
    path = save(tmp_path / "m.safetensors", weights(*map(str, range(2000)), shape=(500,)) | LARGE)
    trace = [
        "strace",
        "-f",
        "-s0",
        "-P",
        path,
        "-e",
        "trace=pread64,read,mmap",
        sys.executable,
        "-m",
        "rxhash",
    ]
    log = subprocess.run(
        [*trace, "hash", "--threads=1", path], capture_output=True, text=True, check=True
    ).stderr
    offsets = [int(offset) for offset in re.findall(r"pread64\(.*, (\d+)\)", log)]
    assert offsets == sorted(offsets)
    assert 5 < len(offsets) < 25
    assert "mmap" not in log


def test_settings_from_the_environment(kernel, monkeypatch):
    assert f"kernel: {kernel}," in cli("--version").stdout
    assert "threads: 5" in cli("--version", env={"RXHASH_THREADS": "5"}).stdout
    for variable in ("RXHASH_THREADS", "RXHASH_KERNEL"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "none")
            with pytest.raises(FormatError, match=f"{variable}: 'none'"):
                digest(b"x")


def test_affinity_limits_the_threads():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    done = python(
        "-c",
        f"{pin}; import rxhash; rxhash.digest(bytes(1 << 26)); print(len(os.listdir('/proc/self/task')))",
    )
    assert done.stdout.strip() == "1", done.stderr


def test_importing_and_hashing_a_file_load_nothing_heavy(tmp_path):
    path = save(tmp_path / "m.safetensors", weights())
    done = python("-c", f"import rxhash, sys; rxhash.digest({str(path)!r}); print(*sys.modules)")
    assert "rxhash" in done.stdout.split()
    assert not {"numpy", "torch", "click", "rich", "fsspec"} & set(done.stdout.split())


def test_sha256_file_reads_files_that_lie_about_their_size():
    import hashlib

    with open("/proc/version", "rb") as file:
        assert rxhash.sha256_file("/proc/version") == hashlib.sha256(file.read()).hexdigest()
