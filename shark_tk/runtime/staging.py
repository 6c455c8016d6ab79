"""Copies for the arrays that a kernel cannot use where they lie."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from shark_tk.errors import BadValueError
from shark_tk.ir.dtypes import Array

_OVERLAP_EFFORT = 100_000  # deciding overlap exactly is NP-complete


# Two arguments' positions, and the range that their addresses differ by when they overlap.
Neighbours = list[tuple[int, int, int, int]]


def neighbours(sizes: Sequence[int], written: Sequence[int]) -> Neighbours:
    """The pairs of contiguous arrays that must not share bytes."""
    return [
        (first, second, -sizes[first], sizes[second])
        for first, second in itertools.combinations(range(len(sizes)), 2)
        if (first in written or second in written) and sizes[first] and sizes[second]
    ]


def any_overlap(addresses: Sequence[int], pairs: Neighbours) -> bool:
    for first, second, low, high in pairs:
        if low < addresses[first] - addresses[second] < high:
            return True
    return False


@contextlib.contextmanager
def staged(
    names: Sequence[str], views: Sequence[Array], written: Sequence[int]
) -> Iterator[list[Array]]:
    """Direct arrays, with no input overlapping an output. Writes back on success."""
    for position in written:
        if _overlaps_itself(views[position]):
            raise BadValueError(
                f"`{names[position]}` is written, but some of its elements share memory, as in a "
                "broadcast or expanded array. Pass a copy."
            )
    for first, second in itertools.combinations(written, 2):
        if _overlap(views[first], views[second]):
            raise BadValueError(
                f"`{names[first]}` and `{names[second]}` are both written, but they overlap in "
                "memory. Pass separate arrays."
            )
    in_place = [views[position] for position in written if _is_direct(views[position])]
    arrays = []
    for position, view in enumerate(views):
        is_clobbered = position not in written and any(
            np.may_share_memory(view, x) for x in in_place
        )
        is_usable = _is_direct(view) and not is_clobbered
        arrays.append(
            view if is_usable else np.array(view, view.dtype.newbyteorder("="), order="C")
        )
    yield arrays
    for position in written:
        if arrays[position] is not views[position]:
            views[position][...] = arrays[position]


def _is_direct(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    """If two elements overlap, then so do the first and the rest along some axis."""
    rest = array
    while rest.ndim and rest.size:
        if _overlap(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False
