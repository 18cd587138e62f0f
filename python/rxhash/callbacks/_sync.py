"""Checks the engine of a TRL trainer against the stream of tensors that TRL sends it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch

from .. import _native
from .._base.dtypes import dtype_named
from .._compare import verify
from .._engines.asking import ask_every_rank, connect
from .._engines.messages import Listed, Wanted
from .._errors import MismatchError, StateError
from .._ranks.tap import Tap, tap
from ._state import in_step

_Pair = tuple[str, torch.Tensor]

#: What FSDP1, activation checkpointing and PEFT add to a name.
_WRAPPERS = re.compile(
    r"^(_fsdp_wrapped_module\.)?base_model\.model\.|_(fsdp|checkpoint)_wrapped_module\.|base_layer\."
)


def _saved_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """TRL sends no buffers, but an engine loads some as weights, such as a router's bias. No stack shards them."""
    buffers = {}
    for path, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                buffers[_WRAPPERS.sub("", f"{path}.{name}").lstrip(".")] = buffer
    return buffers


class SyncCheck:
    """Every rank makes each call, because TRL's stream gathers the tensors."""

    def __init__(self, trainer: Any, on_device: bool, threads: int | None) -> None:
        generation: Any = getattr(trainer, "vllm_generation", None)
        if not hasattr(generation, "_iter_named_params"):
            raise StateError(
                f"TrainerCallback(sync=True) finds no engine to check in this {type(trainer).__name__}. It needs a "
                "trainer of TRL 1.20 or later with use_vllm=True, such as GRPOTrainer. Otherwise leave out sync=True."
            )
        self.generation = generation
        self._trainer = trainer
        self._stream = generation._iter_named_params
        self._on_device = on_device
        self._threads = threads
        #: None on the ranks that leave a server to the main process.
        self._engine: object = None
        if generation.mode == "colocate":
            self._engine = generation.llm
        elif generation.accelerator.is_main_process:
            self._engine = f"vllm+{generation.vllm_client.base_url}"
        #: The dtype in which the engine holds each tensor that it loads.
        self._held: dict[str, str] | None = None
        self._latest: Iterator[_Pair] | None = None
        self._tap: Tap[_Pair] | None = None
        self._checked_step: int | None = None

    def _ask_for_dtypes(self, listing: list[Listed]) -> dict[str, str]:
        if self._engine is None:
            return {}
        held = {}
        for rank in ask_every_rank(connect(self._engine), listing, self._on_device, Wanted.SLICES):
            for piece in rank.answer["slices"]:
                entry = listing[piece.tensor]
                held[entry.name] = (entry.dtype, *piece.casts)[-1]
        return held

    def _learn_dtypes(self) -> dict[str, str]:
        """A digest can't be cast afterwards, so the first sync walks the stream once more, to list it."""
        pairs = itertools.chain(self._stream(), _saved_buffers(self.generation.model).items())
        listed = {name: Listed(name, dtype_named(each.dtype), tuple(each.shape)) for name, each in pairs}
        return in_step(lambda: self._ask_for_dtypes(sorted(listed.values())))

    def _tapping(self, held: dict[str, str]) -> Iterator[_Pair]:
        floats = {name: dtype for name, dtype in held.items() if dtype in _native.FLOATS}
        cast = None
        if floats:
            usual = collections.Counter(floats.values()).most_common(1)[0][0]
            cast = {name: dtype for name, dtype in floats.items() if dtype != usual}
            cast["*"] = usual
        unsent = {name: each for name, each in _saved_buffers(self.generation.model).items() if name in held}

        def with_buffers() -> Iterator[_Pair]:
            yield from self._stream()
            yield from unsent.items()

        self._tap = tap(with_buffers(), cast=cast, on_device=self._on_device, threads=self._threads)
        return filter(lambda pair: pair[0] not in unsent, self._tap)

    def stream(self) -> Iterator[_Pair]:
        """It takes the place of TRL's own. TRL has woken the engine by now, and has not begun to update it."""
        if self._held is None:
            self._held = self._learn_dtypes()
        self._latest = self._stream() if self._engine is None else self._tapping(self._held)
        return self._latest

    def _check(self) -> None:
        # A sync that sent nothing, or stopped early, is held to what it should have sent.
        collections.deque(self._latest or self.stream(), maxlen=0)
        self._latest = None
        step = self._trainer.state.global_step

        def check_own_engine() -> None:
            if self._tap is None:
                return
            try:
                verify(self._engine, against=self._tap.manifest, on_device=self._on_device)
            except MismatchError as error:
                text = f"At step {step}, the engine does not provably hold the trainer's weights.\n{error}"
                raise MismatchError(text, error.diff, names=error.names, ranks=error.ranks) from None

        in_step(check_own_engine)
        self._checked_step = step

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        self._latest = None
        yield
        self._check()

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """A trainer that forgot to sync would otherwise never be checked."""
        may_lag = getattr(self._trainer, "vllm_sync_frequency", 1) > 1
        will_sync = getattr(self.generation, "_llm_weights_sleeping", False)
        if self._checked_step != self._trainer.state.global_step and not (may_lag or will_sync):
            self._latest = None
            self._check()
        yield
