"""Places a checkpoint among the records of a run, for `verify` against a log and for `Watch.find`.

The digests only pick the nearest record. The checkpoint then gets the usual comparison with that record.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .. import _manifest
from .._base.extras import Extra
from .._base.libraries import is_engine
from .._base.side_file import SideFile
from .._base.text import StrPath, counted, label_of, listed, shortened
from .._diff.comparison import Comparison, Request
from .._diff.findings import Difference, Unchecked, Weight
from .._diff.judges import hear
from .._diff.opening import ACTUAL, EXPECTED, TwoSides
from .._diff.summary import LogFacts, StepSpan
from .._diff.ties import with_tied_head
from .._diff.verdict import Evidence, Outcome, Sort, conclude
from .._errors import FormatError
from .._formats.format import access_to, require_file
from .._formats.layouts import resumed_from
from .._formats.side_files import header_texts
from .._formats.training_state import Nesting, model_within, nesting_of
from .._formats.unpickling.any_pickle import content_of
from .._frameworks.opening import is_model
from .._hashing.options import DigestOptions, TensorRules
from .._io.folders import Folder
from .._io.opening import locate
from .._manifest import Manifest, Recorded
from .._ranks.choice import needs_ranks, team_of
from .._tensor.base import Tensor
from .._tensor.source import Group, Source
from .._tensor.views import Cut, renamed
from .log import LogRecord, read

# Reads the step that a checkpoint's own files state.

_STEP_KEY = re.compile(r"(?:(?:app|train\w*)\.)?(global_steps?|iteration|step)")
#: Where Megatron, Lightning and DeepSpeed keep their progress beside the weights.
_PROGRESS_FILE = re.compile(r"(common|meta|(zero_pp_rank_0_)?mp_rank_00_model_states)\.pt")
_TRAINER_STATE = "trainer_state.json"


class _StatedStep(NamedTuple):
    name: str
    step: int

    def fits(self, step: int) -> bool:
        # A loop of the user's own may number its first step 0, and save that number once the step is done.
        return step == self.step or (self.name.rpartition(".")[2] == "step" and step == self.step + 1)


def _listing(source: Source) -> tuple[list[str], dict[str, Extra]]:
    """The names of its tensors, and its plain values."""
    if isinstance(source, Recorded):
        return list(source.manifest.tensors), _manifest.extras_of(source.manifest)
    names = []
    values: dict[str, Extra] = {}
    if source.rereadable and not source.headers:
        for group in source.groups():
            names += [each.name for each in group.tensors]
            values |= group.extras
    return names, values


def _steps_among(values: Mapping[Any, object], file: str = "") -> Iterator[_StatedStep]:
    for name, value in values.items():
        if isinstance(name, str) and _STEP_KEY.fullmatch(name) and re.fullmatch("[0-9]{1,18}", str(value)):
            yield _StatedStep(f"{file}/{name}" if file else name, int(str(value)))


def _progress_in(folder: Folder, base: str) -> Iterator[tuple[str, object]]:
    """What each of its files of progress holds, after its path."""
    if _TRAINER_STATE in folder.listing(base)[0]:
        yield base + _TRAINER_STATE, folder.json(base + _TRAINER_STATE)
    # These files can hold objects of any class, and one that can't be read states nothing.
    with contextlib.suppress(FormatError):
        step = resumed_from(folder, base)
        for name in filter(_PROGRESS_FILE.fullmatch, folder.listing(step)[0]):
            with folder.open(step + name) as opened:
                yield step + name, content_of(require_file(opened, "torch"), opened.label, access_to(opened))


def _stated_steps(given: object, source: Source, values: Mapping[str, Extra]) -> Iterator[_StatedStep]:
    yield from _steps_among({name: each.text for name, each in values.items()})
    yield from _steps_among(header_texts(source.headers), "__metadata__")
    location = locate(given) if source.side_files else None
    if location:
        with location.folder as folder:
            for path, content in _progress_in(folder, location.path) if location.is_folder else ():
                if isinstance(content, Mapping):
                    yield from _steps_among(content, path.removeprefix(location.path))


# Gives a record the names under which PEFT saves an adapter.

_PEFT_ROOT = "base_model.model."


def _saved_name(name: str, adapter: str) -> str:
    if name == f"prompt_encoder.{adapter}.embedding.weight":
        return "prompt_embeddings"
    name = name.replace(f".lora_magnitude_vector.{adapter}.weight", ".lora_magnitude_vector")
    name = re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", name)
    return _PEFT_ROOT + name.removeprefix(_PEFT_ROOT)


def _adapters_in(names: Iterable[str], saved: Collection[str]) -> dict[str, dict[str, str]]:
    """For each adapter that the saved names may be of, its tensors' own names with those that they are saved under."""
    others = [name for name in names if _PEFT_ROOT + name.removeprefix(_PEFT_ROOT) not in saved]
    words = {word for name in others for word in name.split(".")[-3:]}
    adapters = {}
    for word in sorted(words):
        own = {name: _saved_name(name, word) for name in others if word in name.split(".")}
        if any(each in saved for each in own.values()):
            adapters[word] = own
    return adapters


def _every_name(manifest: Manifest) -> dict[str, _manifest.TensorDigest]:
    return {**manifest.tensors, **{alias: manifest.tensors[name] for alias, name in manifest.aliases.items()}}


class _Naming(NamedTuple):
    """How a checkpoint holds the tensors of a record."""

    #: The record's names that it should have, each with the name that it has them under.
    saved_as: dict[str, str]
    #: The tensors of other adapters, which may move without being saved with this one.
    of_others: Collection[str] = ()


def _adapter_naming(record: Manifest, checkpoint: Manifest) -> _Naming | None:
    if "adapter_config.json" not in checkpoint._files:
        return None
    ours = _every_name(record)
    theirs = _every_name(checkpoint)
    adapters = list(_adapters_in(ours, theirs).values())
    if not adapters:
        return None

    def likeness(names: dict[str, str]) -> tuple[int, int]:
        pairs = [(ours[name], theirs[saved]) for name, saved in names.items() if saved in theirs]
        return sum(first.digest == second.digest for first, second in pairs), len(pairs)

    saved_as = dict(max(adapters, key=likeness))
    for name in ours:  # PEFT also saves the embeddings or the biases, if they may have changed.
        saved = _PEFT_ROOT + name.removeprefix(_PEFT_ROOT)
        if saved in theirs and saved not in saved_as.values():
            saved_as[name] = saved
    return _Naming(saved_as, {name for each in adapters for name in each})


# Gives a folder of transformers the tensors of the live model, since only those have digests in a record.


def _joined(name: str, shape: tuple[int, ...], pieces: list[tuple[Cut | None, Tensor]]) -> Tensor | None:
    """None unless the pieces make up the whole tensor."""
    from .._tensor.mosaic import Mosaic, Tile, tiles_exactly  # It loads NumPy.

    first_cut, first = pieces[0]
    if first_cut is None:
        return renamed(first, name) if len(pieces) == 1 else None
    tiles = [(Tile(cut.starts, cut.sizes), each) for cut, each in pieces if cut and each.dtype == first.dtype]
    if len(tiles) < len(pieces) or not tiles_exactly(shape, [tile for tile, _ in tiles]):
        return None
    return Mosaic(name, first.dtype, shape, sum(each.nbytes for _, each in tiles), tiles, first.access())


class _AsLoaded(Source):
    """The folder stays open, and is closed by whoever opened it."""

    def __init__(self, folder: Source, group: Group) -> None:
        super().__init__(folder.label, group)
        self._folder = folder
        self.side_files = folder.side_files
        self.is_model_folder = folder.is_model_folder

    def check_unchanged(self) -> None:
        self._folder.check_unchanged()


def _as_loaded(source: Source, own: Mapping[str, _manifest.TensorDigest]) -> Source:
    """Saving gives some tensors their old names and layouts, and takes stacked experts apart. `own` are the run's."""
    config = source.side_files.get("config.json", SideFile())
    classes = config.content.get("architectures") if isinstance(config.content, dict) else None
    if not (classes and isinstance(classes, list) and source.rereadable):
        return source
    whole = Group()
    for group in source.groups():
        whole.extend(group)

    def is_own(tensor: Tensor) -> bool:
        return tensor.name in own and tuple(own[tensor.name].shape) == tensor.shape

    if all(map(is_own, whole.tensors)):
        return source
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return source
    from .._frameworks.torch.loaders.table import loaded_parts  # They load torch.
    from .._frameworks.torch.loaders.view import Listing
    from .converting import Conversions

    shapes = {each.name: each.shape for each in whole.tensors}
    listing = Listing(shapes, config=config.data, architecture=str(classes[0]))
    parts = loaded_parts(listing)
    stored = {each.name: each for each in whole.tensors}
    tensors: list[Tensor] = []
    # What is only renamed or joined is read in place. The rest has to be computed.
    for inputs, outputs in (
        Conversions(listing, dict(stored)).each(parts) if stored.keys() - parts.keys() else ()
    ):
        if all(is_own(each) and (each.name in inputs or each.name not in shapes) for each in outputs):
            tensors += outputs
            for name in inputs:
                del stored[name]
    by_target: dict[tuple[str, tuple[int, ...]], list[tuple[Cut | None, Tensor]]] = {}
    for tensor in stored.values():
        part = parts.get(tensor.name)
        if part is None or tensor.name in own or part.target not in own or part.target in shapes:
            tensors.append(tensor)
        else:
            by_target.setdefault((part.target, part.shape), []).append((part.cut, tensor))
    for (name, shape), pieces in by_target.items():
        joined = _joined(name, shape, pieces)
        tensors += [joined] if joined else [each for _, each in pieces]
    return _AsLoaded(source, Group(tensors, whole.buffers, whole.extras))


# Compares the model in a checkpoint with records.


class Checkpoint:
    """A source, digested once. `like` is a record of the run, which tells its scheme and where to find its model."""

    def __init__(self, sides: TwoSides, like: Manifest, request: Request) -> None:
        self._sides = sides
        self._request = request
        self._state: list[Unchecked] = []
        self.stated: list[_StatedStep] = []
        sides.open()
        source = sides.team.together(lambda: self._model_in(sides.source(ACTUAL), like))
        self.side = sides.read(ACTUAL, source)[0]
        #: The patterns of the options that have matched on either side.
        self.matched = set(self.side.matched)

    def _model_in(self, source: Source, like: Manifest) -> Source:
        given = self._sides.given[ACTUAL]
        if is_model(given):
            return source
        names, values = _listing(source)
        self.stated = list(_stated_steps(given, source, values))
        nesting = nesting_of(source, lambda: Recorded(like), is_dict=False)
        if "pytorch-lightning_version" in values:
            keys = {name: name.partition(".")[0] for name in (*names, *values)}
            # WeightAveraging saves the average as `state_dict`, and the run's own weights apart.
            key = "current_model_state" if "current_model_state" in keys.values() else "state_dict"
            nesting = Nesting(f"{key}.", {name: first for name, first in keys.items() if first != key})
            # Its global step counts each optimizer, and a log counts each batch.
            if any(name.startswith("optimizer_states.1.") for name in keys):
                self.stated = []
        own = _every_name(like)
        # A watch of the run's whole state has the checkpoint's own names.
        if nesting is None or not own.keys().isdisjoint(nesting.state):
            return _as_loaded(source, own)
        if sum(name in own for name in names) > sum(nesting.inner(name) in own for name in names):
            nesting = nesting._replace(prefix="")
        self._state = [Unchecked(key, Weight.STATE) for key in dict.fromkeys(nesting.state.values())]
        return model_within(source, nesting)

    def hear(self, record: Manifest, first: Manifest) -> Evidence:
        """Compare it with a record. `first` is the first of that run, and shows what has moved."""
        actual = self.side
        outside = list(self._state)
        naming = _adapter_naming(record, actual.manifest)
        if naming:
            at_first = _every_name(first)
            rows = []
            for name, row in _every_name(record).items():
                has_moved = name not in at_first or at_first[name].digest != row.digest
                if name in naming.saved_as or (has_moved and name not in naming.of_others):
                    rows.append(row._replace(name=naming.saved_as.get(name, name)))
                else:
                    outside.append(Unchecked(name, Weight.SUSPECT, "not saved with this adapter"))
            record = _manifest.build(record.scheme, rows, options=record.options)
        watched = TensorRules.parse(
            include=record.options.get("include"), exclude=record.options.get("exclude")
        )
        if watched.filters:
            names = [*actual.names.keys() - _every_name(record).keys(), *actual.manifest.extras]
            unwatched = {name for name in names if watched.excludes(name) or not watched.includes(name)}
            outside += (
                Unchecked(name, Weight.SUSPECT, "the run did not watch it") for name in sorted(unwatched)
            )
            actual = actual.rebuilt(unwatched)
        (expected,) = self._sides.read(EXPECTED, Recorded(record))
        self.matched |= expected.matched
        if expected.manifest != actual.manifest:
            actual = with_tied_head(actual, expected)
        comparison = Comparison(expected, actual, self._request)
        judges = [lambda _: [Outcome(Sort.TENSOR, outside=outside)]]
        return self._sides.heard(lambda: hear(comparison, judges), (expected, actual), self._request.allow)

    def as_record(self, first: Manifest) -> Manifest:
        """The record that the run would have taken of it. What it lacks is as in the run's first record."""
        naming = _adapter_naming(first, self.side.manifest)
        theirs = _every_name(self.side.manifest)
        digests = {}
        for name, row in _every_name(first).items():
            saved = naming.saved_as.get(name) if naming else name
            if saved in theirs:
                digests[row.name] = theirs[saved].digest
        rows = [row._replace(digest=digests.get(name, row.digest)) for name, row in first.tensors.items()]
        return _manifest.build(first.scheme, rows, first.aliases, options=first.options)


def _readable(given: object, options: DigestOptions, like: Manifest) -> object:
    """An engine gives its manifest under the names of the run."""
    if not is_engine(given):
        return given
    from .._engines.check import manifest_of

    return manifest_of(given, options._replace(scheme=like.scheme), like)


def step_of(
    given: object, first: Manifest, options: DigestOptions, lookup: Callable[[str], int | None]
) -> int | None:
    """For a watch, which keeps only its first record and the digests of the others. `lookup` gives a digest's step."""
    given = _readable(given, options, first)
    request = Request(options, team=team_of(needs_ranks(given, options.rules)))
    with TwoSides(first, given, options, request.team) as sides:
        checkpoint = Checkpoint(sides, first, request)
        own = checkpoint.side.manifest.digest
        record = checkpoint.as_record(first)
        # Only the first rank has the log, and all must take the same path.
        step = request.team.on_rank(0, lambda: lookup(own))
        if step is not None or record.digest == own:
            return step
        passes = conclude(checkpoint.hear(record, first), request.allow).passes
    return request.team.on_rank(0, lambda: lookup(record.digest)) if passes else None


class _Search:
    """Goes once through a log, for the record that is most like a checkpoint and for the steps of each tensor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stated = checkpoint.stated
        self._by_name = {name: row.digest for name, row in _every_name(checkpoint.side.manifest).items()}
        self._digests = set(self._by_name.values())
        self._likeness = (-1, -1, False, False)
        #: For each run, its first record, and the first and the last step that have each of the checkpoint's digests.
        self.firsts: dict[int, LogRecord] = {}
        self._spans: dict[int, dict[str, list[int]]] = {}
        self.nearest: LogRecord | None = None
        #: Whether a resume or a new run has since gone back before the nearest record.
        self.is_replaced = False
        self.steps: set[int] = set()

    def read(self, records: Iterable[LogRecord]) -> None:
        for record in records:
            self._see(record)

    def _see(self, record: LogRecord) -> None:
        self.firsts.setdefault(record.run, record)
        self.steps.add(record.step)
        spans = self._spans.setdefault(record.run, {})
        shared = [row for row in record.contents.rows.values() if row[4] in self._digests]
        for *_, digest in shared:
            span = spans.setdefault(digest, [record.step, record.step])
            span[0] = min(span[0], record.step)
            span[1] = max(span[1], record.step)
        in_place = sum(self._by_name.get(row[0]) == row[4] for row in shared)
        fits = all(each.fits(record.step) for each in self._stated)
        likeness = len(shared), in_place, fits, not record.notes.closing
        if likeness >= self._likeness:
            self._likeness = likeness
            self.nearest = record
            self.is_replaced = False
        elif self.nearest and (record.run != self.nearest.run or record.step < self.nearest.step):
            self.is_replaced = True

    def spans_in(self, run: int) -> tuple[StepSpan, ...]:
        """The checkpoint's tensors, by the steps that have them."""
        groups: dict[tuple[int, ...], list[str]] = {}
        for name, digest in self._by_name.items():
            groups.setdefault(tuple(self._spans[run].get(digest, ())), []).append(name)
        unknown = groups.pop((), None)
        spans = [StepSpan(first, last, names) for (first, last), names in sorted(groups.items())]
        return (*spans, StepSpan(None, None, unknown)) if unknown else tuple(spans)


def _steps_in_words(span: StepSpan) -> str:
    if span.first is None:
        return "no recorded step"
    return f"step {span.first}" if span.first == span.last else f"steps {span.first} to {span.last}"


def _sentences(facts: LogFacts, label: str, differs: bool, is_renamed: bool) -> Iterator[str]:
    run = f"run {facts.run} of {label}" if facts.run > 1 else label
    if not differs:
        if is_renamed:
            yield f"Its values are those of step {facts.step} of {run}, but some are under other names."
        else:
            yield f"It has the weights of step {facts.step} of {run}."
        if facts.is_replaced:
            yield "The log has since started again from an earlier step, and has not come back to these weights."
    elif any(each.first is not None for each in facts.spans):
        yield f"It is no step of {run}. The findings are against the nearest, step {facts.step}."
        for span in facts.spans[:8]:
            yield f"From {_steps_in_words(span)}: {counted(len(span.names), 'tensor')} ({listed(span.names, 3)})."
    else:
        yield f"None of its tensors is from a recorded step of {run}."


def hear_logged(log: StrPath, given: object, request: Request) -> Evidence:
    if request.adapter is not None or request.options.whole:
        raise FormatError(
            "A log has only the digests of a run's weights, so it does not go with adapter= (--adapter) or "
            "whole=True (--whole). Check the checkpoint by itself."
        )
    label = label_of(log)
    with contextlib.ExitStack() as resources:
        # With a sharded model, a log that one rank can't read must fail on all.
        together = request.team.together
        records = together(lambda: resources.enter_context(read(log)))
        opening = together(lambda: next(records))
        like = opening.contents.manifest()
        given = _readable(given, request.options, like)
        sides = resources.enter_context(TwoSides(like, given, request.options, request.team))
        checkpoint = Checkpoint(sides, like, request)
        search = _Search(checkpoint)
        together(lambda: search.read(itertools.chain([opening], records)))
        nearest = search.nearest or opening
        manifest = nearest.contents.manifest()
        evidence = checkpoint.hear(manifest, search.firsts[nearest.run].contents.manifest())
    request.options.rules.check_matched(checkpoint.matched)
    (ledger,) = evidence.ledgers
    differs = any(each.kind != "renamed" for each in ledger.differences)
    is_renamed = any(each.kind == "renamed" for each in ledger.differences)
    contradictions = []
    for stated in checkpoint.stated:
        if not stated.fits(nearest.step):
            relation = "nearest to" if differs else "those of"
            note = f"it says step {stated.step}, and the weights are {relation} step {nearest.step}"
            contradictions.append(
                Difference("extra", stated.name, note=note, both_values=(nearest.step, stated.step))
            )
    ledger = ledger._replace(outcomes=[*ledger.outcomes, Outcome(Sort.VALUE, differences=contradictions)])
    facts = LogFacts(nearest.run, nearest.step, search.is_replaced, search.spans_in(nearest.run))
    sentences = list(_sentences(facts, label, differs, is_renamed))
    for stated in checkpoint.stated[:1]:
        if differs and stated.step not in search.steps:
            sentences.append(
                f"The log has no record of step {stated.step}, which {shortened(stated.name)} states."
            )
    if nearest.notes.nan and not differs:
        sentences.append(f"At that step there is NaN in {listed(nearest.notes.nan)}.")
    # The usual advice is to compare the weights themselves, which a log does not have.
    context = evidence.context._replace(log=facts, remarks=tuple(sentences))
    return Evidence([ledger], context)
