"""The one pass over a source, which counts the values of every tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from .._base.writing import has_weights_suffix
from .._diff.findings import Unchecked, Weight
from .._hashing.digester import Digester
from .._hashing.statistics import can_survey, survey_group
from .._tensor.base import Tensor
from .._tensor.source import Group, Source
from .._tensor.views import origin_of
from .checks.scales import LAYOUTS
from .inventory import CountedTensor, Inventory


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


def take_inventory(source: Source, digester: Digester, with_digests: bool = False) -> Inventory:
    workers = digester.workers
    aliases, unchecked = dict[str, str](), list[Unchecked]()
    quantized: list[Tensor] = []

    def announce(group: Group) -> Group:
        group = digester.transforms.apply(group)
        aliases.update(group.aliases or {})
        unchecked.extend(_passed_over(group))
        quantized.extend(each for each in group.tensors if _has_readable_scales(each, group))
        saved, unsaved = (
            [each for each in own if can_survey(each.dtype)] for own in (group.tensors, group.buffers)
        )
        workers.expect(sum(each.nbytes for each in saved + unsaved))
        return Group(saved, unsaved, stream=group.stream)

    def read(group: Group) -> list[tuple[Hashable, CountedTensor]]:
        # Which tensors may be copies is known only at the end, when a stream's bytes are gone.
        is_fleeting = not source.rereadable or group.stream is not None
        tensors, found = group.tensors + group.buffers, []
        results = survey_group(Group(tensors, stream=group.stream), workers, is_fleeting or with_digests)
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
    unchecked.extend(_other_files(source))
    unchecked.sort(key=lambda each: each.weight)
    return Inventory(source, entries, aliases, unchecked, digester.options.rules.filters, workers, quantized)
