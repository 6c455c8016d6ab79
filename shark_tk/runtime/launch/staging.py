"""Staging: copies of the arguments that a kernel cannot use where they lie.

A kernel needs *direct* arrays (aligned and in native byte order) on its own device, with no input
overlapping an output. Any other argument is copied, and copied back if it is written. A staged
launch takes only contiguous arrays, apart from the views that `OnDevice` is told of.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shark_tk.errors import BadValueError
from shark_tk.ir import dtypes
from shark_tk.runtime.arrays.adapter import Argument
from shark_tk.runtime.arrays.device_arrays import Array, allocated, copied
from shark_tk.runtime.arrays.memory import direct_copy, native
from shark_tk.runtime.devices.device import CPU, Device
from shark_tk.runtime.devices.timelines import Point, Queueing, Timeline
from shark_tk.runtime.layouts import ArrayLayout, dense_strides, is_nested

REMEMBERED_DISTANCES = 4

# For each pair of arguments: their positions, the open range that the difference of their addresses
# lies in when their spans meet, and some differences at which two views were found to interleave.
OverlapTests = list[tuple[int, int, int, int, collections.deque[int]]]


def overlap_tests(sizes: Sequence[int], written: Sequence[int]) -> OverlapTests:
    """A test for each pair of arrays that must not share bytes, given the size of each span."""
    return [
        (
            first,
            second,
            -sizes[first],
            sizes[second],
            collections.deque(maxlen=REMEMBERED_DISTANCES),
        )
        for first, second in itertools.combinations(range(len(sizes)), 2)
        if (first in written or second in written) and sizes[first] and sizes[second]
    ]


def _check_written(
    names: Sequence[str], layouts: Mapping[int, ArrayLayout], written: Sequence[int]
) -> None:
    """Refuses written arrays that overlap. `layouts` has those of one address space."""
    here = [position for position in written if position in layouts]
    for position in here:
        if layouts[position].overlaps_itself():
            raise BadValueError(
                f"`{names[position]}` is written, but some of its elements share memory, as in a "
                "broadcast or expanded array. Pass a copy."
            )
    for first, second in itertools.combinations(here, 2):
        if layouts[first].overlaps(layouts[second]):
            raise BadValueError(
                f"`{names[first]}` and `{names[second]}` are both written, but they overlap in "
                "memory. Pass separate arrays."
            )


def _needing_copies(
    layouts: Mapping[int, ArrayLayout], direct: Sequence[int], written: Sequence[int]
) -> list[int]:
    """The arguments that are not direct, and the inputs that a write in place would change."""
    in_place = [layouts[position] for position in written if position in direct]
    return [
        position
        for position, layout in layouts.items()
        if position not in direct
        or (position not in written and any(map(layout.overlaps, in_place)))
    ]


@contextlib.contextmanager
def _staged(
    names: Sequence[str], views: Sequence[dtypes.Array], written: Sequence[int]
) -> Iterator[list[dtypes.Array]]:
    """Direct arrays, with no input overlapping an output. Writes back on success."""
    copied = [position for position, view in enumerate(views) if not _is_direct(view)]
    if layouts := _possible_overlaps(views, written):
        _check_written(names, layouts, written)
        direct = [position for position in layouts if position not in copied]
        copied += _needing_copies(layouts, direct, written)
    arrays = [direct_copy(x) if n in copied else x for n, x in enumerate(views)]
    yield arrays
    for position in written:
        if arrays[position] is not views[position]:
            views[position][...] = arrays[position]


def _possible_overlaps(
    views: Sequence[dtypes.Array], written: Sequence[int]
) -> dict[int, ArrayLayout]:
    """The views that may overlap. NumPy rules out most, at a tenth of an exact test's cost."""
    found = set()
    for position in written:
        view = views[position]
        if not is_nested(view.shape, view.strides, view.itemsize):
            found.add(position)
        for other, array in enumerate(views):
            if other != position and np.may_share_memory(view, array):
                found |= {position, other}
    return {position: ArrayLayout.of(views[position]) for position in found}


def _is_direct(array: dtypes.Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


class Operands(NamedTuple):
    """A launch's buffers, in the kernel's order."""

    names: Sequence[str]
    arguments: Sequence[Argument]
    written: Sequence[int]

    def residents(self) -> dict[int, Array]:
        """The arguments that are not plain host arrays, by position."""
        found = (adapter.resident(array) for array, adapter in self.arguments)
        return {n: array for n, array in enumerate(found) if array is not None}

    def enqueue(
        self, submit: Callable[[Queueing], Point], arrays: dict[int, Array], timeline: Timeline
    ) -> None:
        """Queues the launch after those that use these arrays, and records its use of them."""
        owners = [adapter.keeper(array) for array, adapter in self.arguments], arrays
        point = submit(Queueing(timeline, self._conflicts(arrays), owners))
        for position, array in arrays.items():
            array._memory.note_use(point, writing=position in self.written)

    def wait(self, arrays: dict[int, Array], timeline: Timeline | None) -> None:
        """Waits for the stream, and for queued launches that use these arrays."""
        if timeline:
            timeline.wait()
        for other, value in self._conflicts(arrays):
            other.wait(value)

    def _conflicts(self, arrays: dict[int, Array]) -> list[Point]:
        uses = (x._memory.conflicts(writing=n in self.written) for n, x in arrays.items())
        return [point for points in uses for point in points]


def on_host(
    operands: Operands, timeline: Timeline | None
) -> contextlib.AbstractContextManager[list[dtypes.Array]]:
    """Direct NumPy arrays, with no input overlapping an output. Writes back on success."""
    residents = operands.residents()
    if residents or timeline:
        return _fetched(operands, residents, timeline)
    views = [adapter.view(array) for array, adapter in operands.arguments]
    return _staged(operands.names, views, operands.written)


@contextlib.contextmanager
def _fetched(
    operands: Operands, residents: dict[int, Array], timeline: Timeline | None
) -> Iterator[list[dtypes.Array]]:
    names, arguments, written = operands
    remote = {position: x for position, x in residents.items() if x.device is not CPU}
    _check_written(names, {n: x._layout for n, x in remote.items()}, written)
    operands.wait(residents, timeline)
    views = [adapter.view(array) for array, adapter in arguments]
    with _staged(names, views, written) as arrays:
        yield arrays
    for position in written:
        if position in remote:
            remote[position]._assign(views[position])


@contextlib.contextmanager
def on_stream(
    operands: Operands, shapes: Sequence[tuple[int, ...]], alignment: int
) -> Iterator[list[int]]:
    """The addresses of direct arrays, with no input overlapping an output. Writes back on success.

    The arrays' own library makes each copy, on its current stream, so the host never waits.
    """
    names, arguments, written = operands
    layouts, direct = {}, []
    for position, (array, adapter) in enumerate(arguments):
        fields, address = adapter.inspect(names[position], array)
        dtype, shape, is_direct, _, _, strides = fields
        steps = tuple(x * dtype.itemsize for x in strides or dense_strides(shape))
        layouts[position] = ArrayLayout(address, tuple(shape), steps, dtype.itemsize)
        if is_direct and not strides and shape == shapes[position] and not address % alignment:
            direct.append(position)
    _check_written(names, layouts, written)
    addresses, copies = [x.address for x in layouts.values()], {}
    for position in _needing_copies(layouts, direct, written):
        array, adapter = arguments[position]
        copies[position] = adapter.duplicate(array, shapes[position])
        addresses[position] = adapter.inspect(names[position], copies[position])[1]
    yield addresses
    for position in copies.keys() & written:
        array, adapter = arguments[position]
        adapter.restore(array, copies[position])


class OnDevice:
    """Direct arrays on a device, with no input overlapping an output.

    If `needs_copies`, it must be entered, and it writes back on success.
    """

    def __init__(
        self,
        operands: Operands,
        device: Device,
        overwritten: Collection[int],
        views: Collection[int],
    ) -> None:
        """The kernel never sees the old values of the `overwritten` buffers.

        It has the strides of the `views` built in, so it cannot run if `copies_a_view`.
        """
        names, arguments, written = self._operands = operands
        self._device, self._overwritten = device, overwritten
        self.arrays = {n: x for n, x in operands.residents().items() if x.device is device}
        self._hosts = {
            n: adapter.view(array)
            for n, (array, adapter) in enumerate(arguments)
            if n not in self.arrays
        }
        layouts = {n: array._layout for n, array in self.arrays.items()}
        _check_written(names, layouts, written)
        _check_written(names, {n: ArrayLayout.of(x) for n, x in self._hosts.items()}, written)
        specs = {n: array._spec for n, array in self.arrays.items()}
        direct = [n for n, x in specs.items() if x.is_direct and (n in views or not x.strides)]
        self._duplicated = _needing_copies(layouts, direct, written)
        self._own_copies: dict[int, object] = {}  # the duplicates that their libraries made
        self.needs_copies = bool(self._hosts or self._duplicated)
        self.copies_a_view = any(position in views for position in self._duplicated)

    def __enter__(self) -> list[Array]:
        arrays = dict(self.arrays)
        for position, view in self._hosts.items():
            if position in self._overwritten:
                dtype = native(view.dtype)
                arrays[position] = allocated(view.shape, dtype, self._device, zeroed=False)
            else:
                arrays[position] = copied(view, self._device)
        for position in self._duplicated:
            array, adapter = self._operands.arguments[position]
            own = adapter.duplicate(array, arrays[position].shape)
            if own is not None and (resident := adapter.resident(own)) is not None:
                arrays[position], self._own_copies[position] = resident, own
            else:
                arrays[position] = copied(arrays[position].numpy(), self._device)
        self._used = [arrays[position] for position in range(len(arrays))]
        return self._used

    def __exit__(self, failure: object, *details: object) -> None:
        written = self._operands.written if failure is None else ()
        # All are fetched first, so that a failed copy leaves no host array half updated.
        results = {n: self._used[n].numpy() for n in written if n in self._hosts}
        for position, values in results.items():
            self._hosts[position][...] = values
        for position in written:
            array, adapter = self._operands.arguments[position]
            if position in self._own_copies:
                adapter.restore(array, self._own_copies[position])
                adapter.resident(array)  # waits for the copy
            elif position in self._duplicated:
                self.arrays[position]._assign(self._used[position].numpy())
