"""`rxhash.scan`, which reads a source once and then runs every check on what it has learnt."""

from __future__ import annotations

import contextlib
import math
import posixpath
from collections.abc import Callable, Hashable, Iterator, Mapping

from .._base.parsing import Globs
from .._base.text import first_line, listed
from .._base.writing import has_weights_suffix
from .._diff.findings import Unchecked, Weight
from .._diff.quantized.layout import Entry
from .._errors import FormatError
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.statistics import ValueCounts, can_survey, survey_group
from .._hashing.workers import Progress
from .._manifest import Recorded
from .._ranks.choice import needs_ranks
from .._tensor.base import ZERO_3, Tensor
from .._tensor.source import ITERABLE, Group, Source
from .._tensor.views import origin_of
from .checks import CHECKS, LAYOUTS
from .checksums.audit import Audit
from .checksums.claims import MEGATRON_KIND as INTEGRITY
from .checksums.outcome import Checksum
from .problem import Problem
from .result import Scan
from .values import CountedTensor, Inventory, TensorValues

# The one pass over a source, which counts the values of every tensor.


def _has_readable_scales(tensor: Tensor, group: Group) -> bool:
    return tensor.dtype in LAYOUTS and group.stream is None


def _passed_over(group: Group) -> Iterator[Unchecked]:
    for tensor in (*group.tensors, *group.buffers):
        if _has_readable_scales(tensor, group):
            continue
        if tensor.dtype in LAYOUTS:
            yield Unchecked(tensor.name, Weight.SUSPECT, "block scales are scanned only in a file on disk")
        elif not can_survey(tensor.dtype):
            yield Unchecked(tensor.name, Weight.SUSPECT, f"a scan can't read {tensor.dtype.lower()} values")
        elif tensor.shape == (0,) and tensor.name.endswith(("weight", "bias")):
            yield Unchecked(
                tensor.name, Weight.SUSPECT, "the shape is [0], as that of a ZeRO-3 placeholder is"
            )
    for name, extra in group.extras.items():
        # What has no digest was not understood, and so may hold tensors.
        yield Unchecked(name, Weight.VALUE if extra.digest else Weight.STATE)


def _other_files(source: Source) -> Iterator[Unchecked]:
    for name, file in source.side_files.items():
        if file.note:
            yield Unchecked(name, Weight.SUSPECT, file.note)
        else:
            # A torch file that has keys was opened for its model, and its other tensors are named apart.
            is_unopened = has_weights_suffix(name) and file.keys is None
            yield Unchecked(name, Weight.STATE if is_unopened else Weight.OTHER)


def _take_inventory(
    source: Source,
    digester: Digester,
    with_digests: bool = False,
    counted: Mapping[str, ValueCounts] | None = None,
) -> Inventory:
    """`counted` has the figures of a sharded model's tensors, which are then not read."""
    workers = digester.workers
    aliases, unchecked = dict[str, str](), list[Unchecked]()
    quantized: list[Tensor] = []
    uncounted: dict[str, Entry] = {}

    def announce(group: Group) -> Group:
        group = digester.transforms.apply(group)
        aliases.update(group.aliases or {})
        unchecked.extend(_passed_over(group))
        quantized.extend(each for each in group.tensors if _has_readable_scales(each, group))
        uncounted.update({each.name: each for each in group.tensors if not can_survey(each.dtype)})
        saved, unsaved = (
            [each for each in own if can_survey(each.dtype)] for own in (group.tensors, group.buffers)
        )
        if counted is None:
            workers.expect(sum(each.nbytes for each in saved + unsaved))
        return Group(saved, unsaved, stream=group.stream)

    def read(group: Group) -> list[tuple[Hashable, CountedTensor]]:
        # Which tensors may be copies is known only at the end, when a stream's bytes are gone.
        is_fleeting = not source.rereadable or group.stream is not None
        tensors, found = group.tensors + group.buffers, []
        if counted is None:
            results = survey_group(Group(tensors, stream=group.stream), workers, is_fleeting or with_digests)
        else:
            results = [(counted[each.name], None) for each in tensors]
        for number, (tensor, (survey, digest)) in enumerate(zip(tensors, results, strict=True)):
            is_unsaved, data = number >= len(group.tensors), None if is_fleeting else tensor
            entry = CountedTensor(tensor.name, tensor.dtype, tensor.shape, survey, is_unsaved, data, digest)
            found.append((origin_of(tensor) if source.keeps_tensors else None, entry))
        return found

    groups = map(announce, source.groups())
    try:
        if source.parallel:
            background, count = source.parallel
            parts = list(background.map(read, list(groups), count))
        else:
            parts = list(map(read, groups))
    except BaseException:
        workers.abandoned = True
        raise
    entries = [entry for part in parts for origin, entry in part if origin not in source.dropped]
    # For FSDP, bitsandbytes gives its 4-bit codes the dtype of floats, as which some of them look like NaN.
    names = {entry.name for entry in entries}
    packed = {each.name: each for each in entries if each.is_floating and f"{each.name}.quant_map" in names}
    entries = [entry for entry in entries if entry.name not in packed]
    unchecked += (Unchecked(name, Weight.SUSPECT, "it holds 4-bit codes") for name in sorted(packed))
    uncounted |= packed
    unchecked.extend(_other_files(source))
    unchecked.sort(key=lambda each: each.weight)
    return Inventory(
        source, entries, aliases, unchecked, digester.options.rules.filters, workers, quantized, uncounted
    )


def _require_values(inventory: Inventory) -> None:
    if any(entry.elements and not entry.is_unsaved for entry in inventory.entries):
        return
    if any(tensor.nbytes for tensor in inventory.quantized):
        return
    if any(not entry.elements for entry in inventory.entries):
        remedy = f"Its tensors are empty. {ZERO_3}"
    elif inventory.is_partial:
        remedy = "Change include= (--include) or exclude= (--exclude) so that some tensors remain."
    elif inventory.unchecked:
        names = listed(each.name or "the object in it" for each in inventory.unchecked)
        remedy = f"A scan can't look into {names}. Give weights."
    elif inventory.source.label == ITERABLE:
        remedy = "An iterator can be read only once. Give a new one."
    else:
        remedy = "Check that it is the file, folder or object that holds the weights."
    raise FormatError(
        f"There are no values to scan in {inventory.source.label}, and a check of nothing never passes. {remedy}"
    )


def _values(entry: CountedTensor) -> TensorValues:
    nan, infinite, zeros, largest, norm, _ = entry.survey
    return TensorValues(nan, infinite, zeros, largest, norm / math.sqrt(entry.finite or 1))


def _result(
    found: list[Problem],
    tensors: dict[str, TensorValues],
    unchecked: list[Unchecked],
    scanned: int,
    checksums: list[Checksum],
    path_of: Callable[[str], str] = str,
) -> Scan:
    """`path_of` gives the name that the checksums have for an unchecked file."""
    # A file that is as it was saved may have been saved with NaN in it, so the report still says so.
    unscanned = {path_of(each.name) for each in unchecked if each.weight is Weight.STATE}
    checksums = [
        each._replace(detail="its values were not scanned")
        if each.status == "ok" and each.file in unscanned
        else each
        for each in checksums
    ]
    judged = {each.file for each in checksums if each.status in ("ok", "failed")}
    # A list of checksums that was used is accounted for too.
    judged |= {
        posixpath.join(posixpath.dirname(each.file), each.kind)
        for each in checksums
        if each.kind == INTEGRITY and each.status == "ok"
    }
    unchecked = [
        each for each in unchecked if path_of(each.name) not in judged or each.weight is Weight.SUSPECT
    ]
    differing = [each for each in checksums if each.status in ("failed", "stale")]
    found = [
        Problem("checksum", each.file, None, each.detail, each.status == "stale") for each in differing
    ] + found
    problems, notes = ([each for each in found if each.is_note is wanted] for wanted in (False, True))
    return Scan(problems, tensors, notes, unchecked, scanned, tuple(checksums))


def _figures(inventory: Inventory) -> tuple[dict[str, TensorValues], int]:
    """The values under each name, and how many tensors were scanned."""
    tensors = {entry.name: _values(entry) for entry in inventory.entries}
    tensors |= {alias: tensors[name] for alias, name in inventory.aliases.items() if name in tensors}
    return tensors, len(inventory.entries) + len(inventory.quantized)


def _problems(inventory: Inventory) -> list[Problem]:
    _require_values(inventory)
    return [problem for check in CHECKS for problem in check(inventory)]


def _scan_shards(given: object, digester: Digester) -> Scan:
    """Each rank counts the values that it holds, and one of them runs the checks."""
    from .._ranks.serving import AllRanks
    from .shards import count_on_all_ranks

    team = AllRanks()
    with team.together(lambda: digester.open(given)) as opened:
        joined = team.join(digester, opened)
        digester.transforms.check_matched()
        group, counted = count_on_all_ranks(team, joined, digester.workers)

        def check() -> Scan:
            plain = Digester(DigestOptions(), digester.workers)
            inventory = _take_inventory(Source(opened.label, group), plain, counted=counted)
            inventory = inventory._replace(is_partial=digester.options.rules.filters)
            found = _problems(inventory)
            tensors, scanned = _figures(inventory)
            return _result(found, tensors, inventory.unchecked, scanned, [])

        return team.on_rank(0, check)


def scan(
    source: object,
    *,
    include: Globs = None,
    exclude: Globs = None,
    variant: str | None = None,
    lenient: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Scan:
    """Look for NaN, infinity, zeros, huge values, copied tensors, failed checksums and settings that don't fit.

    The source and the options are as for `digest`. A broken model is not an exception: look at `.healthy`.
    If the model is sharded, every rank must make the call.
    """
    options = DigestOptions.among(locals())
    digester = Digester(options)
    if needs_ranks(source, options.rules):
        return _scan_shards(source, digester)
    audit = Audit(source, options, digester.workers)
    with contextlib.ExitStack() as resources:
        try:
            # A manifest is opened as one under any name, so that it is refused below.
            opened = resources.enter_context(digester.open(source, is_expected=True))
            is_manifest = isinstance(opened, Recorded)
            inventory = None if is_manifest else _take_inventory(opened, digester, audit.needs_digests)
        except (FormatError, OSError) as error:
            if not (checksums := audit.after_error(error)):
                raise
            unread = Unchecked("all tensors", Weight.SUSPECT, first_line(error))
            return _result([], {}, [unread], 0, checksums)
        if inventory is None:
            raise FormatError(
                "The source is a manifest, which holds digests and no values to scan. Give the weights."
            )
        digester.transforms.check_matched()
        found = _problems(inventory)
        checksums = audit.after_scan(inventory)
        opened.check_unchanged()
    tensors, scanned = _figures(inventory)
    return _result(found, tensors, inventory.unchecked, scanned, checksums, audit.path_of)
