"""What the client and the workers tell each other, as JSON. A request holds names, dtypes and shapes, and no code."""

from __future__ import annotations

import enum
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeGuard

from .._base.dtypes import LIBRARY_NAME
from .._base.parsing import is_count, parse_json
from .._base.text import shown
from .._errors import FormatError

VERSION = 2
#: vLLM's path, which its API key guards since it starts with /v1.
VLLM_PATH = "/v1/rxhash"
#: SGLang's action, which the request follows.
SGLANG_ACTION = "rxhash "
MAX_REQUEST, MAX_TENSORS, MAX_NAME, MAX_AXES, MAX_ELEMENTS = 64 << 20, 400_000, 512, 8, 1 << 44
ASLEEP = "it is asleep, so its weights are not in memory. Wake it, at least its weights, and check again"


class Listed(NamedTuple):
    """One tensor of the reference."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Wanted(enum.StrEnum):
    SLICES = enum.auto()
    #: The slices with their receipts, for a reference that has only the digests of whole tensors.
    RECEIPTS = enum.auto()
    #: The listing of the checkpoint that the engine was started with, and no digest.
    LISTING = enum.auto()
    #: What each loaded adapter holds of the listed factors, and nothing of the weights.
    ADAPTERS = enum.auto()


class EngineRequest(NamedTuple):
    #: A random text that each rank sends back, since a rank's reply may be one to an earlier request.
    nonce: str
    #: The digest of the listing, by which a worker finds the plan that it has made before.
    key: str
    #: None at first, so that the listing is sent only to workers that ask for it.
    listing: list[Listed] | None
    on_device: bool
    wanted: Wanted = Wanted.SLICES

    def text(self) -> str:
        return json.dumps({"version": VERSION, **self._asdict()}, separators=(",", ":"))


class Receipt(NamedTuple):
    """The tensor whose digest is `whole` has the digest `part` in some box. That stays true for good."""

    whole: str
    part: str


class Slice(NamedTuple):
    """A box of one tensor of the reference, and the digest of the place where a rank's loader puts it."""

    #: The tensor's position in the listing.
    tensor: int
    box: tuple[tuple[int, int], ...]
    #: The dtypes that the loader converts it to, in order.
    casts: tuple[str, ...]
    #: The parameter's position in the answer's `parameters`.
    parameter: int
    digest: str
    receipts: Sequence[Receipt] = ()


class AdapterAnswer(NamedTuple):
    """What one rank has of one loaded adapter."""

    #: Why it can't be read. The rest then says nothing.
    error: str
    #: That of the slots, and what the kernels multiply by. That is None if the B factors hold the scale.
    dtype: str = ""
    scale: float | None = None
    #: The digest in that dtype of each listed factor that it has.
    digests: Mapping[str, str] = {}
    #: Factors and buffers that are wrong whatever their digest is.
    changed: Mapping[str, str] = {}
    #: What it has besides the listed factors: other factors, and what can't be read.
    unexpected: Sequence[str] = ()
    unread: Sequence[str] = ()
    #: The factors of which no slot of this rank takes any part.
    unserved: Sequence[str] = ()


def is_of_experts(name: str) -> bool:
    """Engines restack and rescale the factors of experts in ways that are not followed."""
    return ".experts." in name


class Answer(TypedDict):
    """One rank's reply. It has an `error`, `needs_listing`, a `listing` or `factors`, or else all the rest."""

    nonce: str
    #: For each kind of parallelism, this rank's index and the number of such ranks.
    place: dict[str, tuple[int, int]]
    error: NotRequired[str]
    needs_listing: NotRequired[bool]
    listing: NotRequired[list[Listed]]
    #: By the name of each loaded adapter.
    factors: NotRequired[dict[str, AdapterAnswer]]
    #: The names of the loaded adapters.
    adapters: NotRequired[list[str]]
    slices: NotRequired[list[Slice]]
    parameters: NotRequired[list[str]]
    #: Tensors of the reference that the loader refused, or that it took in a way that can't be followed.
    refused: NotRequired[dict[str, str]]
    untraced: NotRequired[dict[str, str]]
    #: Tensors of the reference whose layer is reworked and has no seal, and those whose seal is broken.
    unsealed: NotRequired[dict[str, str]]
    broken: NotRequired[dict[str, str]]
    #: Parameters that get no value, or not all of theirs, from the reference, and wrong padding or tables.
    unfilled: NotRequired[dict[str, str]]
    spoiled: NotRequired[dict[str, str]]
    #: The engine's other tensors, which no checkpoint holds.
    unchecked: NotRequired[list[str]]
    ties_embeddings: NotRequired[bool]
    #: An error that stopped the loader before it had placed every tensor.
    loader_error: NotRequired[str]


def _is_shape(shape: object) -> TypeGuard[list[int]]:
    if not (isinstance(shape, list) and len(shape) <= MAX_AXES and all(map(is_count, shape))):
        return False
    return bool(math.prod(max(size, 1) for size in shape) <= MAX_ELEMENTS)


def parse_listed(entry: Any) -> Listed:
    name, dtype, shape = entry if isinstance(entry, list) and len(entry) == 3 else (None, None, None)
    if not (isinstance(name, str) and len(name) <= MAX_NAME and _is_shape(shape)):
        raise FormatError(
            f"{shown(entry)} is not a name of up to {MAX_NAME} characters, a dtype, and a shape of up to "
            f"{MAX_AXES} axes and 2^44 elements"
        )
    if not (isinstance(dtype, str) and dtype in LIBRARY_NAME):
        raise FormatError(f"{shown(name)} has the dtype {shown(dtype)}, which no engine loads")
    return Listed(name, dtype, tuple(shape))


def check_length(length: int) -> None:
    if length > MAX_REQUEST:
        raise FormatError(f"the request is longer than {MAX_REQUEST >> 20} MiB")


def parse_request(text: str | bytes) -> EngineRequest:
    check_length(len(text))
    data = parse_json(text, "The request")
    if not isinstance(data, dict) or data.get("version") != VERSION:
        raise FormatError("the request is not of this version of rxhash. Install one version on both sides")
    nonce, key, listing, on_device, wanted = map(data.get, EngineRequest._fields)
    if not all(isinstance(each, str) and re.fullmatch("[0-9a-f]{32,64}", each) for each in (nonce, key)):
        raise FormatError("the request has no valid nonce and key")
    if not (listing is None or (isinstance(listing, list) and len(listing) <= MAX_TENSORS)):
        raise FormatError(f"the request's listing is not a list of up to {MAX_TENSORS:,} tensors")
    entries = None if listing is None else list(map(parse_listed, listing))
    if entries and len({each.name for each in entries}) < len(entries):
        raise FormatError("the request's listing has a name twice")
    if wanted not in list(Wanted):
        raise FormatError("the request does not say what it wants")
    return EngineRequest(str(nonce), str(key), entries, on_device is True, Wanted(str(wanted)))
