"""Imports an engine once, and forks a server for each line of JSON on standard input. It prints each one's pid."""

import importlib
import json
import os
import signal
import sys
import traceback

HEAVY = {
    "vllm": ["vllm.entrypoints.cli.serve", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"],
    "sglang": ["sglang.srt.entrypoints.http_server"],
}


def serve(engine, arguments, settings, log):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(log, "w") as output, open(os.devnull) as nothing:
        for source, target in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), target)
    os.environ.update(settings)
    try:
        engine.main(arguments)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The engines log to standard output.
    engine = importlib.import_module(f"{sys.argv[1]}_without_kernels")
    engine.prepare()
    for name in HEAVY[sys.argv[1]]:
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A server that has ended then leaves no pid behind.
    for line in sys.stdin:
        if not (pid := os.fork()):
            replies.close()
            serve(engine, **json.loads(line))
        print(pid, file=replies)
