"""The cost model that chooses what runs along a CPU's lanes: programs, iterations or tiles.

A cost is in sixteenths of a scalar instruction. It is an expression in the workload's symbols, so
that a launch can choose by its sizes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable

from shark_tk.compiler.analysis.uniformity import Uniformity, step_of
from shark_tk.ir import ops, symbolic
from shark_tk.ir.core import Op, Region
from shark_tk.ir.functions import FUNCTIONS
from shark_tk.ir.polynomials import Polynomials
from shark_tk.ir.symbolic import Dim, Shape

UNIT = 16
LONG = 256  # a longer loop or axis counts as this long, so that no cost can overflow
SHORT_AXIS = 4  # a trailing dim up to this long is loaded whole and shuffled, not gathered
_ASSUMED_LENGTH = 16  # of a loop or an axis whose length depends on data
_SAMPLED_SIZES, _MAX_SAMPLED_SYMBOLS = (3, 16, LONG), 4
_MAX_DEPTH = 4  # of loops within loops, beyond which lengths are not multiplied

# For each element. Many CPUs gather slowly, so a constant stride is loaded as scalars.
_STRIDED, _GATHER, _SCATTER = 3 * UNIT, 6 * UNIT, 6 * UNIT
_VECTOR_INSTRUCTION = 3 * UNIT // 2  # fewer of them run at once than of scalar ones
_CONSTANT_DIVISION, _SMALL_POWER = 8, 12  # instructions
_ITERATION, _BRANCH = 2 * UNIT, 6 * UNIT  # some branches are mispredicted
_FLOAT_LATENCY = 10 * UNIT  # the instructions that could run while one on floats finishes
_SCRATCH_RECURRENCE = 2 * UNIT  # for each lane: a float that is stored, loaded again and added to
_NEST, _ACROSS_LANES = 40 * UNIT, 30 * UNIT  # to start a vector loop, and to finish a reduction
_DIVERGENCE = 2  # how much longer the slowest lane is taken to run than the mean
_FREE = ops.Constant, ops.Symbolic, ops.Argument, ops.ProgramId, ops.Rearrange, ops.Define


class LaneCosts:
    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes

    def alone(self, region: Region, of_loop: Callable[[Op], Dim | None], depth: int = 0) -> Dim:
        """What a region costs as it is. `of_loop` may give a loop's cost in another form."""
        total: Dim = 0
        for op in region.ops:
            if isinstance(op.primitive, ops.If):
                arms = sum(self.alone(arm, of_loop, depth) for arm in op.regions)
                total += _BRANCH + _halved(arms)
            elif isinstance(op.primitive, ops.Loop):
                cost = of_loop(op)
                if cost is None:
                    cost = _trips(op, depth) * self.iteration_alone(op, of_loop, depth + 1)
                total += cost
            else:
                total += self._operation_alone(op)
        return total

    def iteration_alone(self, loop: Op, of_loop: Callable[[Op], Dim | None], depth: int = 1) -> Dim:
        cost = _ITERATION + self.alone(loop.regions[0], of_loop, depth)
        return max(cost, _recurrence(loop)) if isinstance(cost, int) else cost

    def in_lanes(self, region: Region, uniformity: Uniformity, depth: int = 0) -> Dim:
        """What a region costs for each lane."""
        total: Dim = 0
        for op in region.ops:
            inner = sum(self.in_lanes(x, uniformity, depth + 1) for x in op.regions)
            # A branch's results are selected, and a loop's also pass through scratch.
            kept = uniformity.varying.intersection(op.results) if op.regions else ()
            results = sum(_elements(x.shape) * self._per_lane(op) for x in kept)
            if isinstance(op.primitive, ops.If):
                total += inner + results
            elif isinstance(op.primitive, ops.Loop):
                repeats = _DIVERGENCE if uniformity.is_divergent(op) else 1
                each = inner + 2 * results + 1
                if isinstance(each, int) and any(x.dtype.is_float for x in kept):
                    each = max(each, _SCRATCH_RECURRENCE)
                total += repeats * _trips(op, depth) * each
            elif uniformity.is_varying(op):
                total += _elements(_shape_of(op)) * self._element_in_lanes(op, uniformity)
        return total

    def _per_lane(self, op: Op) -> int:
        """One instruction's share for each lane of a vector."""
        if _is_integer_division(op) and _weight(op) > 1:  # no CPU has a vector instruction for it
            return UNIT
        return _VECTOR_INSTRUCTION // self._lanes(op)

    def _lanes(self, op: Op) -> int:
        return self.vector_bytes // max(
            4, *(x.dtype.itemsize for x in op.results + op.operands[-1:])
        )

    def _operation_alone(self, op: Op) -> Dim:
        shape, weight = [x for x in _shape_of(op) if x != 1], _weight(op)
        if not shape or not weight:
            return weight * UNIT
        lanes, is_reduction = self._lanes(op), isinstance(op.primitive, ops.Reducing)
        each = weight * _VECTOR_INSTRUCTION
        *outer, last = map(_length, shape)
        if outer and isinstance(last, int) and last <= SHORT_AXIS:
            outer[-1], last = last, outer[-1]
            each *= 2 if isinstance(op.primitive, ops.BufferAccess) else 1  # it shuffles too
        elif is_reduction and len(_shape_of(op)) - 1 in getattr(op.primitive, "axes", ()):
            vectors = symbolic.as_dim(symbolic.CeilDiv(last, lanes))
            return math.prod(outer) * (_NEST + _ACROSS_LANES + each * vectors)
        if isinstance(op.primitive, ops.Access) and op.primitive.is_indirect(op):
            return math.prod(outer) * last * _GATHER
        cost = math.prod(outer) * symbolic.as_dim(symbolic.CeilDiv(last, lanes)) * each
        return cost + _NEST * (is_reduction or bool(op.primitive.writes))

    def _element_in_lanes(self, op: Op, uniformity: Uniformity) -> int:
        access = op.primitive
        if not isinstance(access, ops.BufferAccess):
            is_taken = isinstance(access, ops.Take) and uniformity.varying & set(op[access.starts])
            return _GATHER if is_taken else _weight(op) * self._per_lane(op)
        stride = _lane_stride(op, access, uniformity)
        if stride in (-1, 1) or (stride == 0 and not access.writes):
            return self._per_lane(op)
        if stride is not None and 0 < stride <= SHORT_AXIS:
            return self._per_lane(op) * stride
        is_linear = uniformity.varying.intersection(op[access.starts]) <= uniformity.steps.keys()
        return _SCATTER if access.writes else _STRIDED if is_linear else _GATHER


def loop_setup(loop: Op) -> int:
    """What it costs to run a loop's iterations in lanes, however few they are."""
    every = list(loop.regions[0].walk())
    written = [op.primitive.writes for op in every if op.primitive.writes]
    copies = sum(op.primitive.reads in written for op in every) * (len(written) > 1)
    return _NEST * (len(written) + copies) + (_NEST + _ACROSS_LANES) * len(loop.results)


def may_gain(alone: Dim, in_lanes: Dim) -> bool:
    """Whether lanes are clearly the faster at some sizes."""
    symbols = symbolic.by_name(symbolic.symbols_in([alone, in_lanes]))
    varied, rest = symbols[:_MAX_SAMPLED_SYMBOLS], symbols[_MAX_SAMPLED_SYMBOLS:]
    for sizes in itertools.product(_SAMPLED_SIZES, repeat=len(varied)):
        values = dict(zip(varied, sizes, strict=True)) | dict.fromkeys(rest, _ASSUMED_LENGTH)
        with contextlib.suppress(ArithmeticError):  # an exact division rules these sizes out
            before, after = (
                symbolic.evaluate(x, values, in_kernel=True) for x in (alone, in_lanes)
            )
            if 3 * before > 4 * after:
                return True
    return False


def trip_count(loop: Op) -> Dim | None:
    """A loop's length, if the workload decides it."""
    if not isinstance(loop.primitive, ops.For) or not (step := step_of(loop)):
        return None
    polynomials = Polynomials("t")
    span = polynomials.of(loop[ops.For.stop]) - polynomials.of(loop[ops.For.start])
    if symbolic.value_symbols_in([span]):
        return None
    return symbolic.as_extent(symbolic.CeilDiv(span if step > 0 else -span, abs(step)))


def expected_trips(loop: Op) -> Dim:
    count = trip_count(loop)
    return _ASSUMED_LENGTH if count is None else _length(count)


def _recurrence(loop: Op) -> int:
    """The longest chain of float operations from one iteration's scalars to the next's."""
    assert isinstance(loop.primitive, ops.Loop)
    rows = [x for x in loop.primitive.carried(loop) if not x.argument.shape]
    delays = {x.argument: 0 for x in rows}
    for op in loop.regions[0].ops:
        if known := [delays[x] for x in op.inputs() if x in delays]:
            delays |= {x: max(known) + _FLOAT_LATENCY * x.dtype.is_float for x in op.results}
    return max((delays.get(x.yielded, 0) for x in rows), default=0)


def _trips(loop: Op, depth: int) -> Dim:
    return expected_trips(loop) if depth < _MAX_DEPTH else 1


def _length(dim: Dim) -> Dim:
    if symbolic.value_symbols_in([dim]):
        return _ASSUMED_LENGTH
    return symbolic.as_dim(symbolic.Least(dim, LONG))


def _halved(cost: Dim) -> Dim:
    return symbolic.as_dim(symbolic.FloorDiv(cost, 2))


def _elements(shape: Shape) -> Dim:
    return math.prod(map(_length, shape))


def _shape_of(op: Op) -> Shape:
    """The shape over which an operation works."""
    if isinstance(op.primitive, ops.Access):
        return op.primitive.shape
    return max((x.shape for x in (*op.results, *op.operands)), key=len, default=())


def _weight(op: Op) -> int:
    if isinstance(op.primitive, ops.Elementwise):
        number = ops.constant_of(op.operands[-1].primitive)
        if _is_integer_division(op) and number and number > 0:
            return _CONSTANT_DIVISION if int(number).bit_count() > 1 else 1
        if op.primitive.name == "pow" and number is not None and (2 * number) % 1 == 0:
            return _SMALL_POWER
        return FUNCTIONS[op.primitive.name].cost
    if isinstance(op.primitive, ops.BufferAccess):
        return 2  # with its address
    return (
        6 if isinstance(op.primitive, ops.ArgReduce) else int(not isinstance(op.primitive, _FREE))
    )


def _is_integer_division(op: Op) -> bool:
    return op.primitive.mnemonic in ("floordiv", "mod") and op.result.dtype.is_integer


def _lane_stride(op: Op, access: ops.BufferAccess, uniformity: Uniformity) -> int | None:
    """How far apart in memory the elements of neighbouring lanes are, if that is a constant."""
    buffer, total = access.buffer, 0
    dense = [math.prod(buffer.shape[dim + 1 :]) for dim in range(len(buffer.shape))]
    for start, stride in zip(op[access.starts], buffer.strides or dense, strict=True):
        if start in uniformity.varying:
            if start not in uniformity.steps or not isinstance(stride, int):
                return None
            total += uniformity.steps[start] * stride
    return total
