"""Runs a script of this folder in its framework's environment, which `install-frameworks` makes."""

import contextlib
import json
import os
import signal
from pathlib import Path
from unittest import mock

from real_engines import python_of


def outcomes_of(framework, folder, *arguments, ranks=1):
    """What each rank noted."""
    script = Path(__file__).with_name(f"with_{framework}.py")
    path = os.pathsep.join([str(script.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    processes = []
    try:
        for rank in map(str, range(ranks)):
            place = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": str(ranks),
                "LOCAL_WORLD_SIZE": str(ranks),
            }
            with mock.patch.dict(os.environ, place, PYTHONPATH=path):
                processes.append(python_of(framework, script, folder, *arguments, start_new_session=True))
        assert [process.wait(timeout=500) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return [json.loads((folder / f"outcomes-{rank}.json").read_text()) for rank in range(ranks)]
