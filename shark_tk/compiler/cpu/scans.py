"""A scan across the lanes of one vector."""

from __future__ import annotations

from collections.abc import Sequence

from shark_tk.compiler.emit.evaluator import Evaluator
from shark_tk.compiler.emit.numbers import Num
from shark_tk.compiler.plan.nodes import Running


def across_lanes(
    evaluator: Evaluator, scan: Running, state: Sequence[Num], values: list[Num]
) -> tuple[list[Num], list[Num]]:
    """Each lane's result, and the state for the next vector. Takes log2(lanes) shifts."""
    monoid, lanes = scan.monoid, values[0].lanes
    neutral = [value.broadcast(lanes) for value in evaluator.values(monoid.identity)]
    for distance in (1 << power for power in range(lanes.bit_length() - 1)):
        sources = (lane + (distance if scan.reverse else -distance) for lane in range(lanes))
        positions = [source if 0 <= source < lanes else lanes for source in sources]
        earlier = [x.shuffle(positions, fill) for x, fill in zip(values, neutral, strict=True)]
        values = evaluator.combine(monoid, earlier, values)
    results = evaluator.combine(monoid, state, values)
    return results, [result.lane(0 if scan.reverse else lanes - 1) for result in results]
