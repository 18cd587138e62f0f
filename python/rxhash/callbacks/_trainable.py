"""Warns if a resumed run trains other parameters than the run that was saved."""

from __future__ import annotations

import torch

from .._base.text import listed
from .._errors import warn
from ._record import CheckpointRecord
from ._state import frozen_in
from ._verdict import ResumeCheck


class TrainableCheck:
    """Is made when training starts, and finished after the first batch, when every callback has had its turn.

    It only warns, because the run that was saved might have made the same change at this very point.
    """

    def __init__(
        self, label: str, record: CheckpointRecord, model: torch.nn.Module, verdict: ResumeCheck
    ) -> None:
        self._label, self._model, self._verdict = label, model, verdict
        self._saved, self._at_start = set(record.frozen), frozen_in(model)

    def finish(self) -> None:
        now = frozen_in(self._model)
        # A parameter that came back frozen and was unfrozen since is following a schedule.
        thawed = self._saved - now - self._at_start
        for names, was, state in (
            (now - self._saved, "trainable", "frozen"),
            (thawed, "frozen", "trainable"),
        ):
            if own := sorted(name for name in names if not self._verdict.allows(f"trainable.{name}")):
                warn(
                    f"{self._label}: parameters that were {was} when it was saved are {state} after the "
                    f"resume: {listed(own, 8)}. A checkpoint does not restore requires_grad, so set it "
                    "again, or pass allow='trainable' if the change is intended."
                )
