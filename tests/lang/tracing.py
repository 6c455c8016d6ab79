"""Runs what a launch would compile, with no compile: the tests of tracing need thousands."""

import numpy as np

import shark_tk as tk
from shark_tk.ir import ops, symbolic
from shark_tk.jit.runners.base import DryRunner
from shark_tk.runtime.launch import staging


class Interpreter:
    """One program of the tile IR, on NumPy arrays."""

    def __init__(self, arrays, symbols, position):
        self.arrays, self.symbols, self.position, self.values = arrays, dict(symbols), position, {}

    def size(self, dim):
        return int(symbolic.evaluate(dim, self.symbols, in_kernel=True))

    def program_id(self, axis):
        return self.position[axis]

    def run(self, region, arguments=()):
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            results = self.perform(op.primitive, op.regions, [self.values[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))
        return [self.values[x] for x in region.yields]

    def perform(self, primitive, regions, operands):
        if isinstance(primitive, ops.If):
            return self.run(regions[0 if primitive.condition.of(operands) else 1])
        if isinstance(primitive, ops.For):
            carried = primitive.initial.of(operands)
            bounds = (x.of(operands) for x in (primitive.start, primitive.stop, primitive.step))
            for counter in range(*map(int, bounds)):
                carried = self.run(regions[0], [np.array(counter), *carried])
            return carried
        if isinstance(primitive, ops.While):
            goes_on, carried = primitive.condition.of(operands), primitive.initial.of(operands)
            while goes_on:
                goes_on, *carried = self.run(regions[0], carried)
            return carried
        if isinstance(primitive, ops.Define):
            self.symbols[primitive.symbol] = int(primitive.value.of(operands))
            return []
        if isinstance(primitive, ops.Load | ops.Store):
            array = self.arrays[primitive.buffer.name]
            positions, inside = primitive.locate(self, operands, array.shape)
            active = np.asarray(inside & primitive.mask.of(operands))
            given = primitive.pad if isinstance(primitive, ops.Load) else primitive.value
            values = np.array(np.broadcast_to(given.of(operands), active.shape))
            if isinstance(primitive, ops.Store):
                array.reshape(-1)[positions[active]] = values[active]
                return []
            values[active] = array.reshape(-1)[positions[active]]
            return [values]
        return [primitive.evaluate(self, *operands)]


class InterpretingRunner(DryRunner):
    def run(self, call):
        arrays, _, _, timeline = call
        spec = self.spec
        with staging.on_host(self._operands(arrays), timeline) as staged:
            named = dict(zip(self._names, staged, strict=True))
            for position in np.ndindex(spec.grid):
                Interpreter(named, spec.values, position).run(self.build.compilation.program.body)
        return True


class InterpretingContext(tk.gen.LaunchContext):
    """Launches take their usual path, with its guards, as far as the simplified tile IR."""

    def _mode(self):
        return "interpreted"

    def _runner(self, spec):
        return InterpretingRunner(spec)


def traced_constant(kernel, *args):
    with InterpretingContext():
        return kernel(*args).item()
