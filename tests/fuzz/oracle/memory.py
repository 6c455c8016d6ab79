"""Subscripts, loads, stores and atomics. Each works on one array of positions for each dim."""

import numpy as np

from tests.fuzz.oracle.tiles import BOOL, Tile, as_tile, converted


def _line(item, size):
    """The positions that a slice selects. Only literal bounds wrap and clip."""
    if not isinstance(item.start, Tile) and not isinstance(item.stop, Tile):
        return np.arange(size)[item]
    step = item.step or 1
    return int(item.start) + step * np.arange(len(range(0, item.stop - item.start, step)))


def select(subscript, sizes):
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    items = [x for x in items if x is not ...]  # it is only drawn at the end
    items += [slice(None)] * (len(sizes) - sum(x is not None for x in items))
    block = np.broadcast_shapes(*(x.array.shape for x in items if isinstance(x, Tile)))
    shape, placed, remaining, block_end = [], [], iter(sizes), None
    for item in items:
        size = None if item is None else next(remaining)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            line = _line(item, size)
            shape.append(len(line))
            placed.append((line, len(shape)))
        elif not isinstance(item, Tile):
            placed.append((np.array(item + size * (item < 0)), 0))
        else:
            if item.ndim and block_end is None:  # the index tiles' axes go where the first stands
                shape += block
                block_end = len(shape)
            placed.append((item.array.astype(np.int64), block_end or 0))
    positions = [x.reshape(x.shape + (1,) * (len(shape) - end) * bool(x.ndim)) for x, end in placed]
    return [np.broadcast_to(x, shape) for x in positions] or [np.zeros(shape, np.int64)]


def _block(offsets, shape):
    steps = [0] * (len(offsets) - len(shape)) + list(np.indices(shape, sparse=True))
    pairs = zip(offsets, steps, strict=True)
    return [np.broadcast_to(np.int64(int(start)) + step, shape) for start, step in pairs]


def _active(array, positions, where):
    """Which elements are in range and wanted, and the subscript for just those."""
    active = np.broadcast_to(converted(True if where is None else where, BOOL), positions[0].shape)
    for at, size in zip(positions, array.shape, strict=True):
        active = active & (at >= 0) & (at < size)
    return active, tuple(at[active] for at in positions)


def read(array, positions, pad=0, where=None):
    array = np.atleast_1d(array)
    active, chosen = _active(array, positions, where)
    result = np.array(np.broadcast_to(converted(pad, array.dtype), np.shape(active)))
    result[active] = array[chosen]
    return result


def _write(array, positions, value, where=None, combine=None):
    array = np.atleast_1d(array)
    active, chosen = _active(array, positions, where)
    values = np.broadcast_to(converted(value, array.dtype), np.shape(active))[active]
    if combine:
        combine.at(array, chosen, values)
    else:
        array[chosen] = values


class Buffer:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, subscript):
        return Tile(read(self.array, select(subscript, self.array.shape)))

    def __setitem__(self, subscript, value):
        _write(self.array, select(subscript, self.array.shape), value)


def load(buffer, offsets, shape, pad=0, where=None):
    return Tile(read(buffer.array, _block(offsets, tuple(map(int, shape))), pad, where))


def store(buffer, offsets, tile, where=None):
    shape = as_tile(tile).array.shape or as_tile(True if where is None else where).array.shape
    _write(buffer.array, _block(offsets, shape), tile, where)


def gather(buffer, subscript, pad=0, where=None):
    return Tile(read(buffer.array, select(subscript, buffer.array.shape), pad, where))


def scatter(buffer, subscript, value, where=None):
    _write(buffer.array, select(subscript, buffer.array.shape), value, where)


def compare_and_swap(buffer, subscript, expected, value, where=None):
    old = gather(buffer, subscript, 0, where)
    matches = old.array == converted(expected, old.dtype)
    scatter(buffer, subscript, value, Tile(matches & converted(where is None or where, BOOL)))
    return old


def atomic(combine):
    def update(buffer, subscript, value, where=None):
        """The old values are right where the indices are distinct, and only then are they used."""
        positions = select(subscript, buffer.array.shape)
        old = read(buffer.array, positions, 0, where)
        _write(buffer.array, positions, value, where, combine)
        return Tile(old)

    return update
