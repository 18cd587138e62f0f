"""A source is whatever a user points at, opened. It gives its tensors in groups."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .. import _native
from .._base.closing import Closing
from .._base.extras import Extra, SideFile
from .._io.inputs import Background
from .base import Tensor
from .stream import Stream

#: What messages call a source that is an iterable.
ITERABLE = "the iterable"
#: A tensor's name, dtype, shape and length, and how `strict` spells its dtype if not as torch does.
BulkRow: TypeAlias = tuple[str, str, tuple[int, ...], int, str | None]


class FileBulk(NamedTuple):
    """All tensors of a local safetensors file, which the core can list by itself."""

    file: _native.File
    header: _native.Header


class MemoryBulk(NamedTuple):
    """Many contiguous tensors in memory, in the form that the core takes. It can be used once."""

    rows: Iterable[BulkRow]
    spans: Iterable[_native.Span]
    nbytes: int
    #: Whatever keeps the memory alive, even if someone assigns to a parameter's `.data`.
    owners: Sequence[object]


class Group:
    """Tensors that can be read together, and what lies beside them."""

    def __init__(
        self,
        tensors: Iterable[Tensor] = (),
        buffers: Iterable[Tensor] = (),
        extras: Mapping[str, Extra] | None = None,
        aliases: dict[str, str] | None = None,
        bulk: Iterable[FileBulk | MemoryBulk] = (),
        stream: Stream | None = None,
    ) -> None:
        self.tensors = list(tensors)
        #: A module's non-persistent buffers.
        self.buffers = list(buffers)
        self.extras = dict(extras or {})
        #: Further names of its tensors. None if they are yet to be found, by the tensors' identities.
        self.aliases = aliases
        #: Further tensors, with no Python object for each. Thousands of small ones are much faster so.
        self.bulk = list(bulk)
        #: Set if the tensors' bytes arrive once, in order.
        self.stream = stream

    def with_tensors(self, tensors: Iterable[Tensor]) -> Group:
        return Group(tensors, self.buffers, self.extras, self.aliases, self.bulk, self.stream)

    def extend(self, other: Group) -> None:
        self.tensors += other.tensors
        self.buffers += other.buffers
        self.extras |= other.extras
        self.bulk += other.bulk
        if other.aliases:
            self.aliases = (self.aliases or {}) | other.aliases


class Reading(NamedTuple):
    """What decides which tensors a source has."""

    #: Names all that a Python object holds, given a label for errors. Formats that store objects need it.
    walk: Callable[[object, str], Group]
    variant: str | None = None
    lenient: bool = False
    #: List a module's tensors as a weight checker does, and not as its checkpoint would.
    as_checker: bool = False
    #: What is expected may be a manifest under any name. What is checked may not pose as weights.
    is_expected: bool = False
    #: Whether the user's code, such as a progress function, runs while the source is read.
    calls_back: bool = False
    #: Leave nothing outside the digest: no buffer, plain value or file.
    whole: bool = False
    #: Give a transformers or PEFT model the names and layout that `save_pretrained` would write.
    as_saved: bool = False


class Source(Closing):
    """One or more groups. Each is read in full before the next is asked for."""

    #: Whether its tensors can still be read after they have been digested.
    rereadable = True
    #: False if holding on to a tensor would keep its memory from being freed.
    keeps_tensors = True
    #: Whether it was opened to be read whole.
    is_whole = False

    def __init__(self, label: str, *groups: Group) -> None:
        super().__init__()
        self.label, self._groups = label, groups
        #: The threads on which several of its groups are best read at once, and how many.
        self.parallel: tuple[Background, int] | None = None
        #: The headers of its safetensors files.
        self.headers: list[_native.Header] = []
        #: The metadata of its GGUF file, or of the first part. A long array is only described.
        self.gguf_metadata: dict[str, object] | None = None
        #: The other files of its folder. An archive's are known once the last group has been read.
        self.side_files: dict[str, SideFile] = {}
        #: The origins of tensors that turned out not to belong, which are known by then too.
        self.dropped: set[Hashable] = set()

    def groups(self, in_bulk: bool = False) -> Iterator[Group]:
        """`in_bulk` says that the caller has no need to look at each tensor."""
        return iter(self._groups)

    def check_unchanged(self) -> None:
        """Fail if what was read can't be trusted. It is called when all groups have been read."""
