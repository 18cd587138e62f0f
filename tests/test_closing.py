"""No descriptor, thread or connection outlives a call, whether it succeeds, fails or is interrupted.

The garbage collector is off and each exception is still held, so only a real `close` passes.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from huggingface_hub import constants
from safetensors.numpy import save as to_bytes
from servers import FakeHub, Files, Unreliable, running_s3, serving
from support import FROZEN, save_sharded, tar_of, weights

import rxhash
from rxhash import Manifest, RxhashError, tokens
from rxhash._cli import log, parity
from rxhash._cli import tokens as tokens_cli
from rxhash._io import inputs
from rxhash._io.http import Url
from rxhash._tokens.ids import open_ids

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/fd")

A = weights("q.lora_A.weight", "q.lora_B.weight", shape=(256, 256))
OTHER = {name: array + 1 for name, array in A.items()}
MODEL = to_bytes(A)
IDS = np.arange(1000)
PINNED = tokens.pin(IDS, [0, 9], 8)


def descriptors():
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return found


@contextlib.contextmanager
def nothing_left():
    gc.disable()
    try:
        before, threads = descriptors(), set(threading.enumerate())
        yield
        # The test's servers run in this process, and take a moment to notice that a client has gone.
        started = set(threading.enumerate()) - threads
        assert not [each for each in started if "process_request_thread" not in each.name]
        deadline = time.monotonic() + 3
        while descriptors() - before and time.monotonic() < deadline:
            time.sleep(0.005)
        assert not descriptors() - before
    finally:
        gc.enable()


def interrupt(*_):
    raise KeyboardInterrupt


def run(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


#: Each call on weights, and what it raises when the weights are whole.
CALLS = {
    "digest": (rxhash.digest, None),
    "digest of nothing": (lambda place: rxhash.digest(place, include="absent"), RxhashError),
    "interrupted digest": (lambda place: rxhash.digest(place, progress=interrupt), KeyboardInterrupt),
    "diff": (lambda place: rxhash.diff(place, OTHER), None),
    "diff with a missing file": (lambda place: rxhash.diff(place, "absent.safetensors"), FileNotFoundError),
    "verify": (lambda place: rxhash.verify(place, against=OTHER), rxhash.MismatchError),
}
FILE_CALLS = {
    "sha256_file": (rxhash.sha256_file, None),
    "Manifest.load": (Manifest.load, RxhashError),
}
ADAPTER_CALLS = {
    "inspect": (rxhash.lora.inspect, None),
    "interrupted inspect": (lambda place: rxhash.lora.inspect(place, progress=interrupt), KeyboardInterrupt),
}


def check(calls, placed):
    """Make each call on the place that the context manager `placed()` gives."""
    faults = {}
    for name, (call, error) in calls.items():
        try:
            with (
                nothing_left(),
                placed() as place,
                pytest.raises(error) if error else contextlib.nullcontext() as _held,
            ):
                _held = call(place)
        except AssertionError as fault:
            faults[name] = str(fault)
    assert not faults


def at(place):
    return lambda: contextlib.nullcontext(place)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(inputs, "RANGE", 50_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    state = {name: torch.from_numpy(array) for name, array in A.items()}
    archive = tar_of({"adapter_model.safetensors": MODEL}, "w:gz")
    for name, content in {"m.safetensors": MODEL, "m.tar.gz": archive}.items():
        (folder / name).write_bytes(content)
    np.savez_compressed(folder / "m.npz", **A)
    torch.save(state, folder / "m.pt")
    for file in list(folder.iterdir()):
        (folder / f"cut-{file.name}").write_bytes(file.read_bytes()[:-999])
    save_sharded(folder / "sharded", A)
    dcp.save(state, checkpoint_id=folder / "dcp", no_dist=True)
    np.save(folder / "ids.npy", IDS)
    np.savez_compressed(folder / "ids.npz", ids=IDS)
    np.save(folder / "logprobs.npy", -np.ones((2, 9)))
    PINNED.save(folder / "windows.json")
    rxhash.digest(A).save(folder / "manifest.json")
    (folder / "log.jsonl").write_bytes((FROZEN / "watch-1.jsonl").read_bytes())
    return folder


@pytest.fixture(scope="module")
def s3(folder, tmp_path_factory):
    # fsspec starts one event loop for the whole process here, before anything is counted.
    with running_s3(tmp_path_factory.mktemp("s3")) as system:
        system.put(f"{folder}/", "models/closing/", recursive=True)
        yield "s3://models/closing"


@pytest.fixture(scope="module")
def http(folder):
    with serving(Files()) as files:
        files.files = {f"/{file.name}": file.read_bytes() for file in folder.iterdir() if file.is_file()}
        yield files.url


@pytest.fixture(params=["folder", "http", "s3"])
def root(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", ["m.safetensors", "m.tar.gz", "m.npz", "m.pt"])
def test_files(root, name):
    is_adapter = name in ("m.safetensors", "m.tar.gz")
    check(CALLS | FILE_CALLS | (ADAPTER_CALLS if is_adapter else {}), at(f"{root}/{name}"))
    check({"cut": (rxhash.digest, RxhashError)}, at(f"{root}/cut-{name}"))


@pytest.mark.parametrize("name", ["sharded", "dcp"])
@pytest.mark.parametrize("root", ["folder", "s3"], indirect=True)
def test_folders(root, name):
    check(CALLS, at(f"{root}/{name}"))


def test_missing_files_and_manifests(root):
    calls = (rxhash.digest, rxhash.sha256_file, Manifest.load, rxhash.lora.inspect, rxhash.token_digest)
    check({call.__name__: (call, (OSError, RxhashError)) for call in calls}, at(f"{root}/absent.npy"))
    check({"load": (Manifest.load, None)}, at(f"{root}/manifest.json"))


@pytest.mark.parametrize("name", ["m.safetensors", "m.tar.gz"])
def test_pipes(folder, tmp_path, name):
    os.mkfifo(pipe := tmp_path / "pipe")

    def write():
        with contextlib.suppress(BrokenPipeError):
            pipe.write_bytes((folder / name).read_bytes())

    @contextlib.contextmanager
    def written():
        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        yield pipe
        writer.join(3)

    calls = CALLS | FILE_CALLS | ADAPTER_CALLS
    del calls["diff with a missing file"]  # It need not open the pipe, which the writer would wait for.
    check(calls, written)


@pytest.mark.parametrize("name", ["m.safetensors", "m.tar.gz", "m.npz", "m.pt"])
def test_a_callers_file_stays_open(folder, name):
    @contextlib.contextmanager
    def opened():
        with (folder / name).open("rb") as file:
            yield file
            assert not file.closed

    check(CALLS, opened)


@pytest.mark.parametrize("name", ["ids.npy", "ids.npz"])
def test_tokens(root, name):
    calls = {
        "token_digest": (rxhash.token_digest, None),
        "wrong dtype": (lambda ids: rxhash.token_digest(ids, dtype="uint8"), RxhashError),
        "window_digests": (lambda ids: tokens.window_digests(ids, [5, 0], 8), None),
        "pin": (lambda ids: tokens.pin(ids, [0], 8), None),
        "pin past the end": (lambda ids: tokens.pin(ids, [999], 8), RxhashError),
        "verify": (lambda ids: tokens.verify(ids, f"{root}/windows.json"), None),
        "mismatch": (lambda ids: tokens.verify(ids, tokens.pin(IDS + 1, [0], 8)), rxhash.MismatchError),
        "rebuild": (lambda ids: tokens.rebuild(ids, PINNED), None),
    }
    check(calls, at(f"{root}/{name}"))


def test_a_callers_ids_stay_open(http):
    with nothing_left(), open_ids(f"{http}/ids.npy") as ids:
        assert tokens.pin(ids, [0, 9], 8) == tokens.pin(ids, [0, 9], 8) == PINNED


def test_commands(root, tmp_path):
    ids, values, records = (f"{root}/{name}" for name in ("ids.npy", "logprobs.npy", "log.jsonl"))
    calls = {
        "parity": (lambda _: run(parity.command, values, values), None),
        "parity of a cut file": (lambda _: run(parity.command, values, f"{root}/cut-m.npz"), RxhashError),
        "log": (lambda _: run(log.command, records, records), None),
        "log of no log": (lambda _: run(log.command, records, ids), RxhashError),
        "tokens digest": (lambda _: run(tokens_cli.digest, ids), None),
        "tokens pin": (lambda out: run(tokens_cli.pin, ids, "--length=1", "--starts", ids, "-o", out), None),
    }
    check(calls, at(tmp_path / "out.json"))


@pytest.fixture
def hub(store, monkeypatch):
    store.put("blob", MODEL)
    with serving(FakeHub(store, MODEL)) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_SECRET")
        yield hub


def test_the_hub(hub):
    check(CALLS, at("hf://org/model"))
    check(FILE_CALLS | ADAPTER_CALLS, at("hf://org/model/model.safetensors"))
    check({"missing": (rxhash.digest, FileNotFoundError)}, at("hf://org/model/absent"))


@pytest.mark.parametrize("delay", ["silence", "a long pause"])
def test_ctrl_c_ends_the_requests_on_other_threads(hub, store, delay):
    serve, first = store.handle, threading.Lock()

    def handle(request):
        if request.headers["Range"].startswith("bytes=0-"):
            return serve(request)
        if delay == "a long pause":
            request.reply(b"", 503, {"Retry-After": "200"})
        if first.acquire(blocking=False):
            time.sleep(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return request.rfile.read()

    store.handle = handle
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        check({"digest": (rxhash.digest, KeyboardInterrupt)}, at("hf://org/model"))
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_closing_ends_a_wait_for_a_reply_or_a_handshake(scheme):
    with nothing_left(), socket.create_server(("127.0.0.1", 0)) as server:
        url, errors = Url(f"{scheme}://127.0.0.1:{server.getsockname()[1]}/m"), []

        def read():
            try:
                url.read(0, 9)
            except RxhashError as error:
                errors.append(error)

        reader = threading.Thread(target=read)
        reader.start()
        with server.accept()[0] as accepted:
            accepted.recv(1)
            url.close()
            reader.join(5)
        assert "was closed" in str(errors[0])


def test_a_closed_url_sends_no_request():
    with serving(Unreliable(MODEL)) as server:
        (url := Url(server.url)).close()
        with pytest.raises(RxhashError, match="was closed"):
            url.read(0, 9)
        assert not server.requests
