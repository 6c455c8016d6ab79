"""Expands each `ArgSort` into operations that every back end has.

Elements become signed integer keys in the same order. With its position, each key is unique, so any
method is stable. A short axis is ranked by counting, and a long one goes through a bitonic network.
The first few of a long axis, or of one of run-time extent, are selected a block at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from shark_tk.compiler.passes.dead_code import remove_dead_code
from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.ir import dtypes, ops
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, TileType, Value
from shark_tk.ir.symbolic import Dim

_MOST_COUNTED = 32
_COLUMNS = 8  # of the network. Only its few longest comparisons cross them, and so need a gather.
_BLOCK = 128  # the elements that a selection looks at together
_SHORT = 256  # an axis of up to this length is always sorted whole
_MOST_INSERTED = 256  # to select more than this, blocks are sorted


def expand_sorts(program: Program) -> Program:
    """A copy, unless there is no sort."""
    if not any(isinstance(op.primitive, ops.ArgSort) for op in program.body.walk()):
        return program
    copy = clone_program(program)
    copy.body.replace_ops(_expanded)
    remove_dead_code(copy)
    return copy


def _expanded(op: Op) -> list[Op]:
    if not isinstance(sort := op.primitive, ops.ArgSort):
        return [op]
    source, count = op[sort.source], int(sort.shape[-1])
    sorter, length = _Sorter(OpBuilder(location=op.location), sort.shape[:-1]), source.shape[-1]
    keys = sorter.keys(source, sort.descending)
    if not count or length == 0:
        order = sorter.builder.constant(-1)
    elif isinstance(length, int) and length <= max(_SHORT, 8 * count):
        order = sorter.sort_whole(keys, count)
    elif count <= _MOST_INSERTED:
        order = sorter.select_by_insertion(keys, count)
    else:
        order = sorter.select_by_sorting(keys, count)
    axes = tuple(range(len(order.shape)))
    sorter.builder.add(ops.Rearrange(sort.shape, axes), order).set_result(0, op.result)
    return sorter.builder.region.ops


class _Sorter:
    """Puts the least key first. Its tiles have the leading axes `rows`, which sort separately."""

    def __init__(self, builder: OpBuilder, rows: Sequence[Dim]) -> None:
        self.builder, self._rows, self._apply = builder, tuple(rows), builder.apply

    def keys(self, source: Value, descending: bool) -> Value:
        builder, apply, dtype = self.builder, self._apply, source.dtype
        signed = dtypes.SIGNED[max(dtype.bits, 32)]
        least, greatest = dtypes.integer_range(signed)
        keys = builder.value((ops.Bitcast if dtype.bits >= 32 else ops.Cast)(signed), source)
        if dtype.is_float:  # the two zeros get one key, and so do all NaNs
            size, infinity = apply("and", keys, greatest), dtypes.FLOAT_FORMATS[dtype].overflow
            keys = builder.where(apply("lt", keys, 0), apply("neg", size), size)
            keys = builder.where(apply("gt", size, infinity), greatest, keys)
        elif dtype.kind == "unsigned" and dtype.bits >= 32:
            keys = apply("xor", keys, least)
        return apply("not", keys) if descending else keys

    def sort_whole(self, keys: Value, count: int) -> Value:
        length, apply = int(keys.shape[-1]), self._apply
        if length > _MOST_COUNTED:
            padded = 1 << (length - 1).bit_length()
            _, order = self._network(*self._block(keys, self.builder.constant(0), padded), count)
        else:
            order = self._by_counting(keys, count)
        return self.builder.where(apply("lt", self._arange(count), length), order, -1)

    def select_by_sorting(self, keys: Value, count: int) -> Value:
        """Sorts each block together with the best so far."""
        builder, size = self.builder, 1 << (count - 1).bit_length()
        joining = ops.Concatenate((*self._rows, 2 * size), len(self._rows))

        def merge(first: Value, *best: Value) -> Sequence[Value]:
            pairs = zip(best, self._block(keys, first, size), strict=True)
            joined, positions = (builder.value(joining, *pair) for pair in pairs)
            return self._network(joined, positions, size, is_numbered=False)

        length, zero = builder.size(keys.shape[-1]), builder.constant(0)
        bounds = zero, length, builder.constant(size)
        _, order = builder.loop(bounds, self._block(keys, length, size), merge)
        order = self._window(order, zero, count)
        return builder.where(self._apply("lt", order, length), order, -1)

    def select_by_insertion(self, keys: Value, count: int) -> Value:
        """Moves a block's least key among the best so far, for as long as it beats the last."""
        builder, apply = self.builder, self._apply
        length, greatest = builder.size(keys.shape[-1]), dtypes.integer_range(keys.dtype)[1]
        lanes, final = self._cast(self._arange(_BLOCK), dtypes.i32), builder.constant(count - 1)

        def is_ahead(key: Value, best: Value, order: Value) -> Value:
            return apply("or", apply("lt", key, best), apply("lt", order, 0))

        def visit(first: Value, *carried: Value) -> Sequence[Value]:
            def has_more(left: Value, block: Value, *best: Value) -> Value:
                last = (self._window(x, final, 1) for x in best)
                return builder.reduce("max", apply("and", left, is_ahead(block, *last)))

            def insert(left: Value, block: Value, *best: Value) -> Sequence[Value]:
                key = self._least(block)
                is_found = apply("and", left, apply("eq", block, key))
                lane = self._least(builder.where(is_found, lanes, _BLOCK))
                news = key, apply("add", first, self._cast(lane, dtypes.index))
                moves, back = is_ahead(key, *best), builder.constant(-1)
                follows = self._window(moves, back, count)
                best = tuple(
                    builder.where(
                        follows, self._window(old, back, count), builder.where(moves, new, old)
                    )
                    for old, new in zip(best, news, strict=True)
                )
                stays = apply("ne", lanes, lane)
                state = apply("and", left, stays), builder.where(stays, block, greatest), *best
                return has_more(*state), *state

            rest = self._cast(apply("minimum", apply("sub", length, first), _BLOCK), dtypes.i32)
            left = builder.broadcast(apply("lt", lanes, rest), (*self._rows, _BLOCK))
            # The loop carries the block's keys, so that they are computed only once.
            state = left, builder.where(left, self._window(keys, first, _BLOCK), greatest), *carried
            return builder.loop_while(has_more(*state), list(state), insert)[2:]

        shape = (*self._rows, count)
        empty = (
            builder.zeros(TileType(shape, keys.dtype)),
            builder.broadcast(builder.constant(-1), shape),
        )
        return builder.loop([builder.constant(0), length, builder.constant(_BLOCK)], empty, visit)[
            1
        ]

    def _by_counting(self, keys: Value, count: int) -> Value:
        """An element's rank is the number of those that go before it."""
        builder, length = self.builder, int(keys.shape[-1])
        numbers = self._cast(self._arange(length), dtypes.i32)
        is_before = self._precedes(
            [self._as_row(keys), numbers], map(self._as_column, (keys, numbers))
        )
        ranks = builder.reduce("sum", self._cast(is_before, dtypes.i32), -1)
        wanted = self._as_column(self._cast(self._arange(count), dtypes.i32))
        found = builder.where(self._apply("eq", self._as_row(ranks), wanted), numbers, 0)
        return self._cast(builder.reduce("sum", found, -1), dtypes.index)

    def _network(
        self, keys: Value, positions: Value, count: int, *, is_numbered: bool = True
    ) -> Sequence[Value]:
        """The first `count` keys and positions. With `is_numbered`, positions fit in 32 bits.

        The elements lie in a matrix, and the network counts its places down the columns.
        """
        builder, apply, size = self.builder, self._apply, int(keys.shape[-1])
        height, is_packed = size // _COLUMNS, is_numbered and keys.dtype is dtypes.i32
        parts = [keys, positions]
        if is_packed:
            parts = [apply("or", apply("shl", self._cast(keys, dtypes.index), 32), positions)]
        parts = [builder.value(ops.Reshape((*self._rows, height, _COLUMNS)), x) for x in parts]
        row, column = self._as_column(self._arange(height)), self._arange(_COLUMNS)
        place = apply("add", apply("mul", column, height), row)
        row_bits, one, down = int(math.log2(height)), builder.constant(1), builder.constant(-1)

        def stage(level: Value, crosses: bool, bit: Value, *mine: Value) -> Sequence[Value]:
            distance = apply("shl", one, bit)
            at: tuple[Value | ops.Ramp, ...]
            if crosses:
                at = (
                    ops.Ramp(len(self._rows)),
                    apply("xor", column, apply("shr", distance, row_bits)),
                )
            else:
                at = apply("xor", row, distance), ops.Ramp(len(self._rows) + 1)
            others = [self._take(x, (height, _COLUMNS), *at) for x in mine]
            masks = distance, apply("shl", one, level)
            wants_least = apply("eq", *(apply("eq", apply("and", place, x), 0) for x in masks))
            swaps = apply("eq", self._precedes(others, mine), wants_least)
            return [builder.where(swaps, *pair) for pair in zip(others, mine, strict=True)]

        def merge(level: Value, *carried: Value) -> Sequence[Value]:
            top, last_row_bit = apply("sub", level, 1), builder.constant(row_bits - 1)
            across = functools.partial(stage, level, True)
            found = builder.loop([top, last_row_bit, down], carried, across)
            bounds = apply("minimum", top, last_row_bit), down, down
            return builder.loop(bounds, found, functools.partial(stage, level, False))

        parts = builder.loop([one, builder.constant(size.bit_length()), one], parts, merge)
        wanted = self._arange(count)
        at = apply("and", wanted, height - 1), apply("shr", wanted, row_bits)
        parts = [self._take(x, (count,), *at) for x in parts]
        if not is_packed:
            return parts
        return self._cast(apply("shr", parts[0], 32), dtypes.i32), apply("and", parts[0], 2**32 - 1)

    def _precedes(self, these: Iterable[Value], those: Iterable[Value]) -> Value:
        """Compares keys, and then any positions."""
        apply, ((key, other), *ties) = self._apply, zip(these, those, strict=True)
        is_less = apply("lt", key, other)
        for pair in ties:
            is_less = apply(
                "or", is_less, apply("and", apply("eq", key, other), apply("lt", *pair))
            )
        return is_less

    def _block(self, keys: Value, first: Value, size: int) -> tuple[Value, Value]:
        """Some keys and their positions. Those past the end sort last."""
        builder, greatest = self.builder, dtypes.integer_range(keys.dtype)[1]
        positions = self._apply("add", first, self._arange(size))
        is_inside = self._apply("lt", positions, builder.size(keys.shape[-1]))
        block = builder.where(is_inside, self._window(keys, first, size), greatest)
        return block, builder.broadcast(positions, block.shape)

    def _window(self, tile: Value, first: Value, size: int) -> Value:
        rank, zero = len(self._rows), self.builder.constant(0)
        take = ops.Take((*self._rows, size), tuple(map(ops.Ramp, range(rank + 1))))
        return self.builder.value(take, *[zero] * rank, first, tile)

    def _take(self, tile: Value, shape: tuple[int, ...], *at: Value | ops.Ramp) -> Value:
        every, zero = (*map(ops.Ramp, range(len(self._rows))), *at), self.builder.constant(0)
        ramps = tuple(None if isinstance(x, Value) else x for x in every)
        starts = (x if isinstance(x, Value) else zero for x in every)
        return self.builder.value(ops.Take((*self._rows, *shape), ramps), *starts, tile)

    def _least(self, tile: Value) -> Value:
        return self._as_column(self.builder.reduce("min", tile, -1))

    def _as_column(self, tile: Value) -> Value:
        axes = tuple(range(len(tile.shape)))
        return self.builder.value(ops.Rearrange((*tile.shape, 1), axes), tile)

    def _as_row(self, tile: Value) -> Value:
        *rows, last = tile.shape
        axes = (*range(len(rows)), len(rows) + 1)
        return self.builder.value(ops.Rearrange((*rows, 1, last), axes), tile)

    def _arange(self, count: int) -> Value:
        return self.builder.value(ops.Arange((count,)))

    def _cast(self, tile: Value, dtype: dtypes.DType) -> Value:
        return self.builder.value(ops.Cast(dtype), tile)
