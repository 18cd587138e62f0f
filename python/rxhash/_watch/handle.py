"""`watch` and its handle, which record a digest after optimizer steps and assert what has moved."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Self

from .._base.parsing import Globs, is_count
from .._base.parsing import glob as compile_glob
from .._base.text import StrPath, counted, first_line, listed, quoted, shown
from .._base.tracebacks import without_our_frames
from .._diff.bare import bare_digest
from .._errors import FormatError, MismatchError, RxhashError, StateError, WrongTypeError, warn
from .._hashing.options import CastTo, DigestOptions, Rename, Split
from .._hashing.workers import Progress
from .._manifest import Manifest
from .._tensor.numbers import INFINITY, NAN
from .log import LogWriter, Notes, read

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .capture import Capture
    from .events import Trace
    from .stepping import Stepping
    from .tracer import StepTracer

#: How many records `find` remembers besides step 0, at 40 bytes each.
HISTORY = 16_384


def watch(
    model: object,
    optimizer: object,
    *,
    every: int = 1,
    start: int = 0,
    trace: bool = False,
    log: StrPath | None = None,
    background: bool = False,
    group: ProcessGroup | types.EllipsisType | None = ...,
    shards: Mapping[str, int | None] | None = None,
    scheme: str = "tree",
    rename: Rename = None,
    split: Split = None,
    include: Globs = None,
    exclude: Globs = None,
    cast: CastTo = None,
    variant: str | None = None,
    lenient: bool = False,
    on_device: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Watch:
    """Digest `model` now, as step `start`, and again once each step that `every` divides is done.

    Warnings name the trainable parameters that no optimizer holds, and the first step at which a NaN appears.

    Args:
        model: A model, or a list of them such as the stages of a pipeline.
        optimizer: An optimizer, a training stack's wrapper or engine, or a list of them. With a list, a step
            is done once each has stepped, or been skipped by a `GradScaler`.
        start: The number of steps that the run had taken at the checkpoint from which it resumes.
        trace: Also log the batch, the RNG states, each module's output, each gradient and the optimizer's
            settings and state, so that `rxhash log` can name the first thing that differs.
        log: A JSON Lines file to append each record to. `rxhash log A B` compares two.
        background: Hash the parameters during the next forward and backward pass. Call `.wait()`
            before anything but the optimizer changes, frees or offloads them.
        group, shards: As for `distributed.digest`. Giving either makes every record a collective, which
            a sharded model's is anyway.

    The options from `scheme` on are those of `digest`.
    """
    if type(every) is not int or every < 1:
        raise FormatError(f"every is {shown(every)}. Give a number of steps, 1 or more.")
    if not isinstance(start, bool):
        with contextlib.suppress(TypeError):  # A checkpoint may hold its step as a NumPy or torch integer.
            start = operator.index(start)
    if not is_count(start) or start >= 1 << 63:
        raise FormatError(f"start is {shown(start)}. Give the number of steps taken so far, 0 or more.")
    options = DigestOptions.among(locals())
    from .capture import Capture  # They import torch.
    from .stepping import Stepping

    capture = Capture(model, options, group, shards)
    stepping = capture.together(lambda: Stepping(model, optimizer))
    tracer = None
    if trace:
        if log is None and not capture.is_collective:
            raise FormatError("A trace is kept only in the log. Give log= a file, or leave out trace=True.")
        from .tracer import StepTracer

        tracer = capture.together(lambda: StepTracer(model, stepping.traced(), capture.workers))
    return Watch(capture, stepping, every, log, background, start, tracer)


@contextlib.contextmanager
def _naming(step: int) -> Iterator[None]:
    """Replicas that have drifted apart are found by the digest, which knows nothing of steps."""
    try:
        yield
    except MismatchError as error:
        error.args = (f"At step {step}: {error}",)
        raise


def _weights(manifest: Manifest) -> dict[str, object]:
    """What the manifest says of each tensor inside its digest, under each of the tensor's names."""
    weights: dict[str, object] = {name: tensor[1:] for name, tensor in manifest.tensors.items()}
    return weights | {alias: weights[name] for alias, name in manifest.aliases.items()}


def _beside(manifest: Manifest) -> dict[str, object]:
    """What it has a digest of besides its list of tensors: plain values, buffers and further names."""
    values: dict[str, object] = {name: digest for name, digest in manifest.extras.items() if digest}
    values |= {name: buffer[1:] for name, buffer in manifest.buffers.items()}
    return values | {alias: (manifest._table.row(name) or ())[1:] for alias, name in manifest.aliases.items()}


def _contents(manifest: Manifest) -> dict[str, object]:
    """Everything that the manifest has a digest of."""
    return _beside(manifest) | _weights(manifest)


def _unread(manifest: Manifest) -> set[str]:
    return {name for name, digest in manifest.extras.items() if digest is None}


def _empty(manifest: Manifest) -> set[str]:
    return {row.name for row in (*manifest.tensors.values(), *manifest.buffers.values()) if not row.nbytes}


class _Sighting(NamedTuple):
    """The model as the watch last read it. The assertions go by this once the model is out of reach."""

    step: int
    manifest: Manifest
    #: As in a `Survey`.
    flaws: set[tuple[str, str]]


class Watch:
    """The handle that `watch` returns. As a context manager, it closes itself."""

    def __init__(
        self,
        capture: Capture,
        stepping: Stepping,
        every: int,
        log: StrPath | None,
        background: bool,
        start: int = 0,
        tracer: StepTracer | None = None,
    ) -> None:
        self._stepping = stepping
        self._capture: Capture | None = capture
        self._filters = capture.options.rules.only_filters()
        self._every, self._start, self._step, self._tracer = every, start, start, tracer
        self._among = capture.among
        self._log: LogWriter | None = None
        self._release_log: Callable[[], None] = lambda: None
        self._history, self._forgotten = bytearray(), 0
        self._pending: Future[None] | None = None
        with _naming(start):
            self._first = self._latest = self._capture.now()
        if not any(tensor.nbytes for tensor in self._first.tensors.values()):
            raise FormatError(
                "Every tensor of the model is empty, and a check of nothing never passes. Load or gather "
                "its weights first."
            )
        self._initial = _contents(self._first)
        self._compared: tuple[Manifest, set[str]] = self._first, set()
        self._at_start = self._capture.survey(_weights(self._first))
        #: The tensors that any survey has found to be buffers.
        self._buffers = set(self._at_start.buffers)
        #: Why `close` could not read the model, if it could not.
        self._unreadable: str | None = None
        #: For each tensor that has ever differed from the first record, the first step at which it did.
        self._changed_at: dict[str, int] = {}
        #: For each tensor that has ever held a NaN, the first step at which it did.
        self._nan_at: dict[str, int] = {}
        try:
            self._is_logged = any(capture.on_each_rank(lambda: self._open_log(capture, log)))
            self._record(capture, start, self._first, self._at_start.flaws)
        except BaseException:
            self._release_log()
            raise
        self._worker = ThreadPoolExecutor(1, "rxhash-watch") if background else None
        #: The trainable parameters that no optimizer held at the first step.
        self._unheld: list[str] = []
        #: Whether the loop itself writes the weights after the optimizer, so that a record waits for the next pass.
        self._waits_for_loop = False
        #: The traces of a step whose record is waiting for that.
        self._due: list[Trace] | None = None
        stepping.follow(self.wait, self._end_step, capture.is_collective)
        if tracer:
            tracer.begin_step((start + 1) % every == 0)

    def _open_log(self, capture: Capture, log: StrPath | None) -> bool:
        from .capture import claim_log

        if log is not None and capture.writes_log:
            self._log = LogWriter(log)
            self._release_log = claim_log(self._log.path)
        return self._log is not None

    def _append(self, capture: Capture, step: int, manifest: Manifest, notes: Notes) -> None:
        if self._is_logged:
            capture.together(lambda: self._log.append(step, manifest, notes) if self._log else None)

    def _end_step(self, step: int | None = None) -> None:
        """A caller that gave `watch` its optimizers as `Driven` calls this, with its own number for the step."""
        capture = self._capture
        if capture is None:
            return
        self.wait()
        if self._step == self._start and not self._stepping.is_driven:
            self._check_optimizers(capture)
        self._step = self._step + 1 if step is None else step
        try:
            if self._step % self._every == 0:
                self._due = capture.on_each_rank(self._tracer.end_step) if self._tracer else []
                if not self._waits_for_loop:
                    self._take_due()
        finally:
            if self._tracer:
                self._tracer.begin_step((self._step + 1) % self._every == 0)
        if self._step == self._start + 1 and self._unheld:
            from .stepping import unheld_message

            warn(
                f"{unheld_message(self._unheld)} If another optimizer trains them, give watch a list of all."
            )

    def _check_optimizers(self, capture: Capture) -> None:
        found = capture.on_each_rank(self._stepping.holdings)
        names = dict.fromkeys(name for each in found for name in each.unheld)
        self._unheld = [
            name for name in names if self._filters.includes(name) and not self._filters.excludes(name)
        ]
        has_masters = any(each.has_masters for each in found)
        if not capture.is_collective:
            self._waits_for_loop = has_masters or found[0].is_apart
        elif has_masters and not self._stepping.is_wrapped:
            # The ranks don't start their next pass together, as in a pipeline, so no collective can wait for it.
            raise StateError(
                "The optimizer holds copies of the model's parameters, so watch can't tell when all ranks have "
                "written the weights. Give watch an object whose step() steps its .optimizer and then writes them."
            )
        if self._waits_for_loop:
            self._stepping.before_each_pass(self._take_due)

    def _take_due(self) -> None:
        traces = self._due
        capture = self._capture
        if traces is None or capture is None:
            return
        self._due = None
        step = self._step
        # A collective on another thread would interleave with the training loop's own.
        if capture.is_collective or self._worker is None:
            with _naming(step):
                manifest = capture.now()
            self._record(
                capture, step, manifest, self._flaws(capture, manifest, self._differences(manifest)), traces
            )
        else:
            finish = capture.begin(step, self._differences)
            self._pending = self._worker.submit(lambda: self._record(capture, step, *finish(), traces))

    def _record(
        self,
        capture: Capture,
        step: int,
        manifest: Manifest,
        flaws: set[tuple[str, str]],
        traces: Sequence[Trace] = (),
    ) -> None:
        """`flaws` need only cover the tensors that differ from the first record."""
        self._latest = manifest
        self._recorded_step = step
        self._history += bytes.fromhex(manifest.digest) + step.to_bytes(8, "little")
        if len(self._history) > 40 * HISTORY:
            del self._history[:40]
            self._forgotten += 1
        notes = self._see(step, manifest, flaws)
        # The log comes after `_see`, so that a full disk does not hide the step from the assertions.
        self._append(capture, step, manifest, notes._replace(resumed=0 < step == self._start, traces=traces))
        self._warn_of_first_nan(step, max(step - self._every, self._start))

    def _see(self, step: int, manifest: Manifest, flaws: set[tuple[str, str]]) -> Notes:
        """Keep what the assertions need of the model at this step, and return what the log says of its values."""
        moved = self._differences(manifest)
        self._changed_at |= dict.fromkeys(moved.difference(self._changed_at), step)
        flaws = flaws | {each for each in self._at_start.flaws if each[0] not in moved}
        self._last_seen = _Sighting(step, manifest, flaws)
        nan = sorted(name for name, flaw in flaws if flaw == NAN and name not in manifest.aliases)
        for name in nan:
            self._nan_at.setdefault(name, step)
        # An infinity that was there at the start, as in a bias that masks some outputs, is no divergence.
        infinite = {name for name, flaw in flaws - self._at_start.flaws if flaw == INFINITY}
        return Notes(nan=nan, infinite=sorted(infinite - manifest.aliases.keys()))

    def _warn_of_first_nan(self, step: int, seen_before: int) -> None:
        # A NaN that the model came with must not hide the first one that training makes.
        if any(self._start < at < step for at in self._nan_at.values()):
            return
        new = [name for name, at in self._nan_at.items() if at == step]
        if new:
            when = f"step {step}" if step - seen_before <= 1 else f"one of steps {seen_before + 1} to {step}"
            warn(f"NaN first appears at {when}, in {listed(new, 8)}.")

    def _flaws(self, capture: Capture, manifest: Manifest, moved: set[str]) -> set[tuple[str, str]]:
        """The model is read again only for what is new, or what its digest has not proved to be finite."""
        from .capture import suspects_in

        names = moved & suspects_in(manifest)
        if not self._initial.keys() >= moved:
            names |= moved - self._initial.keys()
        if not names:
            return set()
        found = capture.survey(names)
        self._buffers |= found.buffers
        return found.flaws

    def _differences(self, manifest: Manifest) -> set[str]:
        """From the first record. A step asks more than once."""
        compared = self._compared
        if compared[0] is not manifest:
            compared = self._compared = manifest, self._compare(manifest)
        return compared[1]

    def _compare(self, manifest: Manifest) -> set[str]:
        first = self._first
        if not (first._table.has_layout_of(manifest._table) and first.aliases == manifest.aliases):
            return {name for name, _ in self._initial.items() ^ _contents(manifest).items()}
        beside = {name for name, _ in _beside(first).items() ^ _beside(manifest).items()}
        return beside.union(manifest._table.unlike(first._table))

    @property
    def latest(self) -> Manifest:
        """The manifest of the last recorded step."""
        self._join()
        return self._latest if self._due is None else self._current()

    def wait(self) -> None:
        """Finish the last step's record, and raise its error if it has one.

        The record may be under way in the background, or waiting for the loop to copy its master weights.
        """
        self._take_due()
        self._join()

    def _join(self) -> None:
        if self._pending is not None:
            self._pending.exception()  # If Ctrl-C ends this wait, the next one must still block.
            pending, self._pending = self._pending, None
            pending.result()

    @property
    def _reachable(self) -> Capture | None:
        """The way to read the model between steps. There is none after `close`, or on one rank of many."""
        if self._capture is None or self._capture.is_collective:
            return None
        return self._capture

    def _current(self) -> Manifest:
        """The model after the last step that it has taken."""
        self._join()
        if self._reachable:
            return self._reachable.now()
        if self._step == self._start:
            raise StateError(
                f"Only step {self._start} was recorded, so there is nothing to compare. The watched optimizer "
                "has taken no step."
            )
        if self._last_seen.step == self._step:
            return self._last_seen.manifest
        cause = "a sharded model is read only for a record"
        remedy = "Assert after a step that every= divides, or after all ranks have closed the watch"
        if self._unreadable is not None:
            cause = f"close() could not read the model ({self._unreadable})"
            remedy = "Close the watch before the model is freed"
        raise StateError(
            f"Nothing is known of the {counted(self._step - self._last_seen.step, 'step')} after step "
            f"{self._last_seen.step}, as {cause}. {remedy}."
        )

    def _look(self, pattern: str) -> tuple[Manifest, set[str], set[str]]:
        """The manifest to judge by, the names that match and have digests, and the matches that have none."""
        if not isinstance(pattern, str):
            raise WrongTypeError(
                f"The pattern is {shown(pattern)}. Give one glob, as a string, in each call."
            )
        current = self._current()
        matches = compile_glob(pattern)
        names = set(filter(matches, (*self._initial, *_contents(current), *self._changed_at)))
        unread = set(filter(matches, _unread(self._first) | _unread(current))) - names
        if names - (_empty(self._first) & _empty(current) - self._changed_at.keys()):
            return current, names, unread
        if unread:
            raise FormatError(
                f"The pattern {quoted(pattern)} matches only what was not read: {listed(sorted(unread))}. "
                "To watch a tensor, register it as a parameter or a buffer."
            )
        if names:
            raise FormatError(
                f"The pattern {quoted(pattern)} matches only empty tensors, such as {quoted(min(names))}, "
                "and a check of nothing never passes. Give a pattern that matches tensors with values."
            )
        raise FormatError(
            f"The pattern {quoted(pattern)} matches nothing. The names are like "
            f"{listed(_weights(self._first), 2)}."
        )

    @without_our_frames
    def assert_moved(self, glob: str = "*") -> None:
        """Raise `MismatchError` unless a matching tensor has moved, and none to NaN or infinity.

        Buffers move without training, so they count only if the pattern matches nothing else. A matching
        parameter that is trainable, in no optimizer and unmoved fails it too.
        """
        current, matched, _ = self._look(glob)
        names = matched & (_weights(self._first).keys() | _weights(current).keys())
        if not names:
            raise FormatError(
                f"The pattern {quoted(glob)} matches no weights, but only {listed(sorted(matched))}, which can "
                "change without training. Give a pattern for parameters."
            )
        moved = names & self._differences(current)
        flaws = self._flaws(self._reachable, current, moved) if self._reachable else self._last_seen.flaws
        # An infinity that was there at step 0, as in a bias that masks some outputs, is no divergence.
        flaws = {each for each in flaws if each[1] == NAN or each not in self._at_start.flaws}
        if flaws := {(name, flaw) for name, flaw in flaws if name in moved}:
            broken, kinds = sorted({name for name, _ in flaws}), sorted({flaw for _, flaw in flaws})
            steps = [self._nan_at[name] for name in broken if name in self._nan_at]
            since = f" The first NaN was recorded at step {min(steps)}." if steps else ""
            raise MismatchError(
                f"{len(broken):,} of the {counted(len(names), 'tensor')} matching {quoted(glob)} moved to "
                f"{' or '.join(kinds)}: {listed(broken, 8)}.{since} Check the loss and the learning rate.",
                names=broken,
            )
        names = names - self._buffers or names
        if not moved & names:
            only_buffers = f" Only buffers moved: {listed(sorted(moved), 2)}." if moved else ""
            raise MismatchError(
                f"None of the {counted(len(names), 'tensor')} matching {quoted(glob)} has moved after "
                f"{counted(self._step - self._start, 'step')}.{only_buffers} Check that they get "
                "gradients and are in the optimizer.",
                names=sorted(names),
            )
        idle = sorted(set(filter(compile_glob(glob), self._unheld)) - moved)
        if idle:
            from .stepping import unheld_message

            raise MismatchError(unheld_message(idle), names=idle)

    @without_our_frames
    def assert_frozen(self, glob: str) -> None:
        """Raise `MismatchError` if any match differs from the first record, or did at a later step."""
        current, names, unread = self._look(glob)
        moved = names & self._differences(current)
        if unread:
            warn(
                f"assert_frozen({quoted(glob)}) can't vouch for {listed(sorted(unread), 8)}, which watch does not read."
            )
        steps = {
            name: self._changed_at.get(name, self._step) for name in moved | (names & self._changed_at.keys())
        }
        if steps:
            raise MismatchError(
                f"{len(steps):,} of the {counted(len(names), 'tensor')} matching {quoted(glob)} did not stay "
                f"frozen, first seen at step {min(steps.values())}: {listed(sorted(steps), 8)}.",
                names=sorted(steps),
            )

    def find(self, manifest: object) -> int | None:
        """The last recorded step whose weights this checkpoint, adapter, engine, manifest or `tree:<hex>` has, or None.

        The last step is found even if it has no record. Step 0 is a hit too, so test the result with `is None`.
        """
        self._join()
        scheme, digest = bare_digest(manifest) or (self._first.scheme, None)
        if scheme != self._first.scheme:
            raise FormatError(
                f"The watch records {self._first.scheme} digests, and this one is {scheme}. "
                "Give watch and digest the same scheme."
            )
        if digest is None:
            from .placing import step_of

            options = DigestOptions(scheme, self._filters)
            step = step_of(self._among.readable(manifest, options), self._first, options, self._find_digest)
        else:
            step = self._find_digest(digest)
        if step is None and self._forgotten and not self._log:
            warn(
                f"Only step {self._start} and the last {HISTORY:,} records were searched. Give watch a log= to "
                "search all."
            )
        return step

    def _find_digest(self, digest: str) -> int | None:
        step = self._find_record(digest)
        if step is None and self._recorded_step < self._step:
            last = self._reachable.now() if self._reachable else self._last_seen.manifest
            if last.digest == digest:
                return self._step
        return step

    def _find_record(self, digest: str) -> int | None:
        at = self._history.rfind(bytes.fromhex(digest))
        if at >= 0:
            return int.from_bytes(self._history[at + 32 : at + 40], "little")
        if self._forgotten and self._log:
            found = None
            with read(self._log.path) as records:
                for record in records:
                    if record.contents.digest == digest:
                        found = record.step
                    elif record.step == 0:  # It starts a new run, and only the last run counts.
                        found = None
            return found
        return self._start if digest == self._first.digest else None

    def _see_before_closing(self, capture: Capture, tracer: StepTracer | None) -> None:
        """Read the model once more, since more than the optimizer can change it, and end the log with that."""
        seen = self._last_seen
        try:
            with _naming(self._step):
                manifest = capture.now()
            flaws = self._flaws(capture, manifest, self._differences(manifest))
        except MismatchError:
            raise
        except (RxhashError, RuntimeError, OSError) as error:  # The model may have been offloaded by now.
            self._unreadable = first_line(error)
            return
        nans_before = len(self._nan_at)
        notes = self._see(self._step, manifest, flaws)
        is_recorded = seen.step == self._step and _contents(manifest) == _contents(seen.manifest)
        traces = self._due or []
        if tracer and self._step == self._start and any(capture.on_each_rank(lambda: tracer.has_passes)):
            traces = capture.on_each_rank(tracer.end_replay)
        if traces or not is_recorded:
            self._append(capture, self._step, manifest, notes._replace(closing=True, traces=traces))
        if len(self._nan_at) > nans_before:
            self._warn_of_first_nan(self._step, seen.step)

    def close(self) -> None:
        """Finish the pending record, read the model a last time, and stop watching."""
        self._close(reads_model=True)

    def _close(self, reads_model: bool, is_failing: bool = False) -> None:
        self._stepping.close()
        tracer = self._tracer
        self._tracer = None
        if tracer:
            tracer.close()
        capture = self._capture
        self._capture = None
        try:
            self._join()
        finally:
            if self._worker is not None:
                self._worker.shutdown()
            try:
                if capture and capture.all_ranks_close(self._step, reads_model, is_failing):
                    self._see_before_closing(capture, tracer)
            finally:
                if capture:
                    self._release_log()
            self._latest = self._latest if self._due is None else self._last_seen.manifest
            self._due = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._close(reads_model=True, is_failing=kind is not None)
