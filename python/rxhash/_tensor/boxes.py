"""Turns a range of row-major positions into rectangles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Cover a range of row-major positions, in order, with a few rectangular selections."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = 1
    for size in shape[1:]:
        row *= size
    while start < stop:
        index, inside = divmod(start, row)
        whole_rows = 0 if inside else (stop - start) // row
        if whole_rows:
            yield (slice(index, index + whole_rows),)
            start += whole_rows * row
        else:
            end = min(row, inside + stop - start)
            for box in boxes(shape[1:], inside, end):
                yield (slice(index, index + 1), *box)
            start += end - inside
