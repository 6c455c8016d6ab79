"""A kernel can be made from tile IR, with no Python function."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.passes.specialize import specialize
from shark_tk.gen.kernels import kernel_from_ir, launcher_of
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Buffer, BufferRole, Program
from shark_tk.lang.signature import BufferParameter, Signature
from tests.devices import device_for
from tests.launching import B, M, N, T, ramp

n, b = symbolic.symbol("N"), symbolic.symbol("B")


def program():
    """`y[i] = x[i] * B`, with a program for each element."""
    x = Buffer("x", BufferRole.INPUT, dtypes.i64, (n,))
    y = Buffer("y", BufferRole.OUTPUT, dtypes.i64, (n,))
    builder = OpBuilder()
    i, always = builder.value(ops.ProgramId(0)), builder.constant(True, dtypes.bool)
    value = builder.value(ops.Load((), (None,), x), i, always, builder.constant(0, dtypes.i64))
    factor = builder.value(ops.Cast(dtypes.i64), builder.value(ops.Symbolic(b)))
    builder.add(ops.Store((), (None,), y), i, always, builder.apply("mul", value, factor))
    return Program("times", (n,), (x, y), (), builder.region, workload=(b, n))


def signature(dims=(N,), constants=None):
    parameters = [
        BufferParameter(
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD), kind[*dims, tkl.i64]
        )
        for name, kind in [("x", tkl.InputBuffer), ("y", tkl.OutputBuffer)]
    ]
    return Signature("times", parameters, tkl.Grid[N], constants or {}, [], is_functional=True)


times = kernel_from_ir(signature(constants={b: 3}), program())
X = np.arange(5)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_it_launches(device):
    with tk.gen.LaunchContext(device=device_for(device)):
        assert_array_equal(times(X), 3 * X)
        assert_array_equal(times(x=X[:2]), [0, 3])


def test_it_binds_and_its_arguments_are_checked():
    assert_array_equal(times.bind({B: 7})(X), 7 * X)
    assert repr(times) == "<kernel times on Grid[N]>"
    with pytest.raises(ValueError, match="N = 4 from a constant"):
        times.bind({N: 4})(X)


def test_it_exports(tmp_path):
    times.export(tmp_path / "times.vmfb")
    assert_array_equal(tk.load(tmp_path / "times.vmfb")(X), 3 * X)


def test_it_gives_test_dispatch_ir():
    with tk.gen.TestLaunchContext() as context:
        assert_array_equal(times(X), 3 * X)
    (launch,) = context.launches
    assert (launch.constants, launch.workload) == ({B: 3}, {N: 5})
    assert "@isolated_benchmark" in launch.mlir


def test_it_is_a_pytorch_operator():
    operator, arguments = times.torch_op(torch.arange(5))
    assert operator(*arguments).tolist() == [0, 3, 6, 9, 12]


def test_what_needs_a_function_is_refused():
    with pytest.raises(tk.Error, match=r"`times` was made from IR .* cannot be pickled"):
        pickle.dumps(times)


def test_the_debugger_runs_its_ir():
    with tk.gen.DebugLaunchContext():
        assert times(np.arange(5)).tolist() == [0, 3, 6, 9, 12]


@pytest.mark.parametrize(
    ("declared", "body", "message"),
    [
        (signature(), program(), "the symbol B has no value"),
        (signature((N + 1,), {b: 3}), program(), "the IR of `times` has the buffers"),
        (signature(constants={b: 3}), specialize(program(), {b: 2}), "has the constants {B: 2}"),
    ],
    ids=["symbol", "buffers", "constants"],
)
def test_ir_that_does_not_fit_its_signature_is_refused(declared, body, message):
    with pytest.raises(tk.Error, match=message):
        kernel_from_ir(declared, body)(X)


def test_a_kernel_derived_from_another_follows_its_dtypes_and_its_python_state():
    settings = {"offset": 1}

    @tk.gen.kernel(M)
    def plus(x: tkl.InputBuffer[M, T], y: tkl.OutputBuffer[M, T]):
        i = tkl.program_id(0)
        y[i] = x[i] + settings["offset"]

    def subtracting(specialization):
        traced, guards = launcher_of(plus).definition.source(specialization)
        builder, copies = OpBuilder(), {}
        for op in traced.body.ops:
            is_add = op.primitive == ops.Elementwise("add")
            builder.clone(op, copies, primitive=ops.Elementwise("sub") if is_add else None)
        traced.body = builder.region
        return traced, guards

    minus = kernel_from_ir(launcher_of(plus).signature, subtracting)
    assert_array_equal(minus(X), X - 1)
    settings["offset"] = 4
    assert_array_equal(minus(X), X - 4)
    assert_array_equal(minus(ramp(3)), ramp(3) - 4, strict=True)
