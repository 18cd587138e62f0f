"""Element types, by their safetensors names."""

from .._native import DTYPES

BITS = {name: bits for name, bits, _ in DTYPES}
#: torch's name without its prefix, which is also NumPy's and ml_dtypes' name.
LIBRARY_NAME = {name: library for name, _, library in DTYPES if library}
FROM_LIBRARY = {library: name for name, library in LIBRARY_NAME.items()}
#: torch's storage types that no file format names. Each goes by its own name, in upper case.
RAW_TORCH = frozenset(
    [f"{sign}INT{bits}" for sign in ("", "U") for bits in range(1, 8)]
    + ["BITS8", "BITS16", "BITS1X8", "BITS2X4", "BITS4X2"]
)
INTEGERS = tuple(f"{sign}{bits}" for sign in "UI" for bits in (8, 16, 32, 64))


def dtype_named(dtype: object) -> str:
    """The safetensors name of a dtype given by that name, by torch's or NumPy's, or as their object."""
    text = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return FROM_LIBRARY.get(text.lower(), text.upper())


def size_of(dtype: str, shape: tuple[int, ...]) -> int | None:
    """A tensor's length in bytes, if its dtype is known and the length fits 64 bits."""
    if dtype not in BITS:
        return None
    if 0 in shape:
        return 0
    bits = BITS[dtype]
    for size in shape:
        bits *= size
        if bits >> 67:
            return None
    return bits // 8
