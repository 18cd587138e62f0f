"""Starts real vLLM and SGLang servers on loopback, in the environments that `install` makes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import urllib3

import rxhash

STAND_INS = Path(__file__).parent / "stand_ins"
sys.path.append(str(STAND_INS))
import sglang_without_kernels  # noqa: E402
import vllm_without_kernels  # noqa: E402

ENVIRONMENTS = Path(os.environ.get("RXHASH_TEST_ENGINES", Path.home() / ".cache/rxhash/engines"))
KEY = "key-of-the-tests"
KEYS = {"VLLM_API_KEY": KEY, "SGLANG_ADMIN_API_KEY": KEY}


def python_of(environment, *arguments, **options):
    """The Python of an environment such as "vllm" or "vllm-0.24", in which that engine starts."""
    path = os.pathsep.join([str(STAND_INS), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {name: value for name, value in os.environ.items() if name not in KEYS}
    env |= {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "VLLM_PLUGINS": "stand_ins,rxhash"}
    python = ENVIRONMENTS / environment / "bin/python"
    return subprocess.Popen([python, *arguments], env=env, text=True, **options)


def _flags(options):
    for name, value in options.items():
        if value is None:
            continue
        yield f"--{name.replace('_', '-')}"
        yield from () if value is True else (str(value),)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, engine, port, log):
        self.address, self.url, self.log = f"{engine}://127.0.0.1:{port}", f"http://127.0.0.1:{port}", log

    def request(self, path, body=None, key=KEY, method="POST"):
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        return urllib3.request(
            method, self.url + path, json=body, headers=headers, retries=False, timeout=120
        )

    def call(self, method, *arguments):
        """A method of `Faults`, on every worker of vLLM."""
        return self.request("/collective_rpc", {"method": method, "args": list(map(str, arguments))})


class Launcher:
    def __init__(self, environment):
        self._engine = environment.partition("-")[0]
        self._process = python_of(
            environment,
            STAND_INS / "launcher.py",
            self._engine,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def close(self):
        self._process.communicate(timeout=60)

    def _arguments(self, model, port, options):
        options = {"host": "127.0.0.1", "port": port} | options
        if self._engine == "vllm":
            own = {"api_key": KEY, "worker_extension_cls": "faults.Faults"}
            return ["serve", str(model), *_flags(vllm_without_kernels.SMALL | own | options)]
        own = {"model_path": model, "admin_api_key": KEY}
        return list(
            _flags(
                {
                    name: value
                    for name, value in (sglang_without_kernels.SMALL | own | options).items()
                    if value
                }
            )
        )

    @contextlib.contextmanager
    def serving(self, model, settings=None, **options):
        """`settings` are variables of the environment, and `options` the server's flags."""
        with tempfile.TemporaryDirectory() as folder:
            server = Server(self._engine, port := _free_port(), Path(folder, "log"))
            request = {
                "arguments": self._arguments(model, port, options),
                "settings": settings or {},
                "log": str(server.log),
            }
            print(json.dumps(request), file=self._process.stdin, flush=True)
            pid = int(self._process.stdout.readline())
            try:
                _wait_for(server, pid)
                yield server
            except BaseException:
                print(server.log.read_text()[-40_000:])
                raise
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)


def _wait_for(server, pid):
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        os.kill(pid, 0)  # It raises if the server has ended.
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            if server.request("/v1/models", method="GET").status == 200:
                return
        time.sleep(0.2)
    raise TimeoutError("The server did not start.")


def found(reference, server, **options):
    """The findings of a check, each as its kind, name and detail."""
    return [
        (each.kind, each.name, each.detail)
        for each in rxhash.diff(reference, server.address, **options).findings
    ]
