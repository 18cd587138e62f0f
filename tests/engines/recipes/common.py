"""What the scripts of this folder share. Each runs in its framework's environment, and writes its outcomes as JSON."""

import asyncio
import concurrent.futures
import importlib.machinery
import inspect
import json
import os
import pickle
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from manual_recipes import DROPPED, hunks_of

from rxhash import MismatchError

FOLDER = Path(sys.argv[1])
MODEL = str(FOLDER / "model")
RANK = int(os.environ["RANK"])
RANKS = int(os.environ["WORLD_SIZE"])
_outcomes = {}


def join_ranks():
    """The ranks meet at a file, because a TCP store would listen on every interface."""
    dist.init_process_group("gloo", f"file://{FOLDER}/group", rank=RANK, world_size=RANKS)


def note(case, outcome):
    _outcomes[case] = outcome
    (FOLDER / f"outcomes-{RANK}.json").write_text(json.dumps(_outcomes))


def findings_of(error):
    return sorted([each.kind, each.name] for each in error.diff.findings)


def follow_the_manual(heading):
    """The framework's files are imported with the edits that the manual gives under that heading."""
    hunks = hunks_of(heading)
    get_code = importlib.machinery.SourceFileLoader.get_code

    def edited_code(loader, name):
        edits = [(old, new) for path, old, new in hunks if loader.path.endswith(f"/{path}")]
        if not edits:
            return get_code(loader, name)
        source = Path(loader.path).read_text()
        for old, new in edits:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        return compile(source + "\nimport rxhash\n", loader.path, "exec")

    importlib.machinery.SourceFileLoader.get_code = edited_code


def without_flash_attention():
    for module in "", ".bert_padding", ".utils", ".utils.distributed":
        name = f"flash_attn{module}"
        sys.modules[name] = mock.MagicMock(__spec__=types.SimpleNamespace(name=name))


def try_syncs(parameters, sync, lose_a_tensor):
    """A healthy sync and then a broken one, each of new weights."""
    for case in "healthy", "broken":
        with torch.no_grad():
            for each in parameters:
                each.mul_(1.3)
        if case == "broken":
            lose_a_tensor()
        try:
            sync()
            note(case, [])
        except MismatchError as error:
            note(case, findings_of(error))


def without_the_tensor(pairs):
    return (pair for pair in pairs if pair[0] != DROPPED)


# These take the place of Ray, whose cluster would listen on every interface.


class Reply:
    def __init__(self, future: concurrent.futures.Future):
        self.result = future.result
        self._future = future

    def __await__(self):
        return asyncio.wrap_future(self._future).__await__()


def get(replies):
    return [each.result() for each in replies]


class Handle:
    """Calls an actor's methods on its own event loop, with arguments that have been pickled."""

    def __init__(self, actor):
        self._actor = actor
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, method, *arguments, **options):
        async def call():
            result = method(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        return Reply(asyncio.run_coroutine_threadsafe(call(), self._loop))

    def __getattr__(self, name):
        def remote(*arguments, **options):
            arguments, options = pickle.loads(pickle.dumps((arguments, options)))
            return self.run(getattr(self._actor, name), *arguments, **options)

        return types.SimpleNamespace(remote=remote)


def bare(kind, **attributes):
    """An instance that skips its constructor, which would need a cluster or a GPU."""
    made = object.__new__(kind)
    vars(made).update(attributes)
    return made
