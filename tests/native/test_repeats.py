"""Repeat launches on the native path: they are taken when they may be, and only then."""

import dataclasses
import gc
import sys
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from shark_tk.jit.launcher import Launcher
from shark_tk.native import loader
from tests.launching import B, N, T, copy, ramp, run_python, scaled, two_outputs

pytestmark = pytest.mark.skipif(not loader.is_supported(), reason="has no native path")
libraries = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["np", "torch"])


def repeated(call):
    """The result of a third call, in which Python's launch path has no part."""
    call(), call()
    with mock.patch.object(Launcher, "launch", side_effect=AssertionError("not a native repeat")):
        return call()


@libraries
def test_each_form_of_call_is_repeated(convert):
    x, y = convert(ramp(3, 5)), convert(np.zeros((3, 5), np.float32))
    assert repeated(lambda: copy(x, y)) is None
    assert_array_equal(y, ramp(3, 5))
    for call, factor in [
        (lambda: scaled(x), 2),
        (lambda: scaled(x, 3.0), 3),
        (lambda: scaled(x, factor=4), 4),
        (lambda: scaled(factor=np.float32(5), x=x), 5),
    ]:
        found = repeated(call)
        assert type(found) is type(x)
        assert_array_equal(found, factor * ramp(3, 5))
    for wrong in lambda: scaled(x, 1.0, factor=1), lambda: scaled(x, other=1), scaled:
        with pytest.raises(tk.Error, match=r"scaled\(x, factor\)"):
            wrong()


@libraries
def test_new_outputs_and_temporaries_start_at_zero(convert):
    @tk.gen.kernel(1)
    def partly(
        x: tkl.InputBuffer[N],
        total: tkl.TemporaryBuffer[1],
        y: tkl.OutputBuffer[N],
        z: tkl.OutputBuffer[tkl.f32],
        extra: tkl.InputBuffer[N] | None = None,
    ):
        total[0] += x[1]
        y[0] = total[0]
        z[...] = 7 if extra is None else extra[2]

    x = convert(ramp(3))
    for _ in range(3):
        y, z = repeated(lambda: partly(x))
        assert (y.tolist(), z.tolist()) == ([1, 0, 0], 7)
        y += 9
    assert repeated(lambda: partly(x, x))[1] == 2


def test_whatever_python_would_refuse_is_still_refused():
    x, y, z = ramp(2, 3), ramp(2, 3), ramp(2, 3)
    repeated(lambda: two_outputs(x, y, z))
    frozen = ramp(2, 3)
    frozen.flags.writeable = False
    for arguments, message in [
        ((x.view(np.int32), y, z), "dtype"),
        ((x, y[:1], z), "dim 0 of `y`"),
        ((x, y.reshape(3, 2), z), "dim 0 of `y`"),
        ((x, frozen, z), "read-only"),
        ((x, y, y), "overlap"),
        ((np.ma.array(x), y, z), "masked"),
        ((x, y, None), "None"),
    ]:
        with pytest.raises(tk.Error, match=message):
            two_outputs(*arguments)


def test_whatever_python_would_copy_is_still_copied():
    x, y, z = ramp(2, 3), ramp(2, 3), ramp(2, 3)
    repeated(lambda: two_outputs(x, y, z))
    unaligned = np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3)
    unaligned[...] = x
    for source in lambda: y, lambda: x.astype(">f4"), lambda: unaligned:
        for _ in range(4):
            y[...] = x
            two_outputs(source(), y, z)
            assert_array_equal(y, x[::-1])


@pytest.mark.parametrize(
    ("dtype", "values", "refused"),
    [
        (tkl.f32, [0.1, -0.0, 3, True, 1e39, np.float16(0.1), np.int8(-2), 2**70], [10**400, "1"]),
        (tkl.f64, [0.1, -0.0, 2**53 + 1, np.float32(0.1), np.inf], [None, 1j]),
        (tkl.bf16, [0.1, 1 + 2**-8 + 2**-40, 257], [[1]]),
        (tkl.i8, [-128, 127, np.int64(5), True], [128, -129, 1.0, np.float64(1)]),
        (tkl.u32, [0, 2**32 - 1], [-1, 2**32]),
        (tkl.i64, [-(2**63), 2**63 - 1, -1], [2**63]),
        (tkl.u64, [1, 2**63 - 1, 2**64 - 1, np.uint64(2**63)], [-1, 2**64]),
        (tkl.bool, [True, False, 1, np.True_], [2, 0.0]),
    ],
    ids=lambda x: str(x) if isinstance(x, tkl.DType) else "",
)
def test_a_scalar_has_the_bits_that_it_has_on_the_vm(dtype, values, refused):
    @tk.gen.kernel(1)
    def echo(
        before: tkl.i8,
        value: dtype,
        after: tkl.f64,
        y: tkl.OutputBuffer[dtype],
        z: tkl.OutputBuffer[tkl.f64],
    ):
        y[...], z[...] = value, before + after

    repeated(lambda: echo(0, values[0], 0))
    for value in values:
        with tk.gen.TestLaunchContext():
            expected = echo(-3, value, 0.5)
        first = echo.bind({})(-3, value, 0.5)
        for y, z in echo(-3, value, 0.5), first:
            assert (y.tobytes(), z) == (expected[0].tobytes(), -2.5)
    for value in refused:
        with pytest.raises(tk.Error, match="`value` is a scalar"):
            echo(0, value, 0)


def test_symbols_and_consts_are_part_of_the_key():
    @dataclasses.dataclass(unsafe_hash=True)
    class Box:
        number: int

    @tk.gen.kernel(1)
    def fill(size: N, what: tkl.Const, y: tkl.OutputBuffer[N, tkl.i32]):
        y[:] = what.number if isinstance(what, Box) else len(repr(what))

    for size, what in (2, 1), (3, 1), (np.int8(3), 1.0), (3, True), (3, (1, "a")), (3, -0.0):
        assert repeated(lambda: fill(size, what)).tolist() == [len(repr(what))] * size  # noqa: B023
    with pytest.raises(tk.Error, match="must be an integer"):
        fill(3.0, 1)
    box = Box(1)
    for box.number in 1, 1, 1, 2:
        assert fill(1, box) == box.number


def test_a_changed_setting_is_seen():
    class Settings:
        shift = 0

    table, items, array, factor = {"a": 1}, [10], np.int32([100]), 1

    @tk.gen.kernel(1)
    def read(y: tkl.OutputBuffer[tkl.i32]):
        y[...] = (table["a"] + table.get("b", 0) + items[0] + Settings.shift) * factor

    @tk.gen.kernel(1)
    def read_array(y: tkl.OutputBuffer[tkl.i32]):
        y[...] = int(array[0])

    assert (repeated(read), repeated(read_array)) == (11, 100)
    table["a"] = 2
    assert (read(), repeated(read)) == (12, 12)
    table["b"] = 3
    assert (read(), repeated(read)) == (15, 15)
    items[0] = 20
    assert (read(), repeated(read)) == (25, 25)
    Settings.shift = 1
    assert (read(), repeated(read)) == (26, 26)
    factor = 2
    assert (read(), repeated(read)) == (52, 52)
    array[0] = 7
    assert read_array() == 7


def test_a_context_is_seen():
    @tk.gen.kernel(1, constants={B: 1})
    def constant(x: tkl.InputBuffer[1], y: tkl.OutputBuffer[tkl.i32]):
        y[...] = B

    @tk.gen.thread(1)
    def outer():
        constant(x)

    x = ramp(1)
    assert repeated(lambda: constant(x)) == 1
    with tk.gen.LaunchContext({B: 2}, device="cpu"):
        assert (constant(x), repeated(lambda: constant(x))) == (2, 2)
    with tk.gen.TestLaunchContext(run=False) as context:
        assert [constant(x) for _ in range(3)] == [0] * len(context.launches) == [0] * 3
    with tk.Stream("cpu") as stream:
        stream.close()
        with pytest.raises(tk.Error, match="closed"):
            constant(x)
    with pytest.raises(tk.Error, match="from inside another"):
        outer()


def test_what_pytorch_must_see_is_not_repeated():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    x, seen = torch.ones(2, 3), []
    weight = torch.nn.Parameter(x.clone())
    repeated(lambda: scaled(x))
    with torch.no_grad():
        assert not repeated(lambda: scaled(weight)).requires_grad
    assert scaled(weight).requires_grad and scaled(x.clone().requires_grad_()).requires_grad
    assert scaled(torch._neg_view(x)).eq(-2).all()
    with pytest.raises(tk.Error, match="it has no storage"):
        scaled(torch._efficientzerotensor((2, 3)))
    with Recording():
        scaled(x)
    assert any("shark_tk.scaled" in name for name in seen)
    with torch.profiler.profile() as profile:
        scaled(x)
    assert any("shark_tk::scaled" in event.name for event in profile.events())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tk.Error, match="tangent"):
        scaled(torch.autograd.forward_ad.make_dual(x, x))
    assert scaled(x.to("meta")).is_meta
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for wrong in x.to_sparse(), freed:
        with pytest.raises(tk.Error, match="plain dense tensor"):
            scaled(wrong)


def test_a_written_tensor_gets_a_new_version_and_its_own_memory():
    x, y = torch.ones(2, 3), torch.zeros(2, 3)
    repeated(lambda: copy(x, y))
    assert (x._version, y._version) == (0, 3)
    original = torch.zeros(2, 3)
    for _ in range(4):
        copy(x, lazy := torch._lazy_clone(original))
        assert (original.sum(), lazy.sum()) == (0, 6)
    with torch.inference_mode():
        frozen = torch.zeros(2, 3)
        repeated(lambda: copy(x, frozen))
        assert frozen.equal(x) and repeated(lambda: scaled(x)).is_inference()


@pytest.mark.parametrize("rank", [2, 5, 6])
def test_a_tensors_offset_strides_and_dtype_are_read(rank):
    whole = torch.arange(3.0 * 2**rank).view(3, *[2] * rank)
    for _ in range(2):
        for x in whole[0], whole[1], whole[2].mT, whole[1].view(torch.int32), whole.double()[2]:
            assert repeated(lambda x=x: kernels.add(x, x)).equal(x + x)


def test_a_tensor_that_is_misaligned_or_has_lost_its_memory_is_not_repeated():
    x, memory = torch.ones(2, 3), bytearray(b"\0" + ramp(2, 3).tobytes())
    repeated(lambda: scaled(x))
    misaligned = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(2, 3)
    assert_array_equal(scaled(misaligned), 2 * ramp(2, 3))
    torch._C._set_throw_on_mutable_data_ptr(forbidden := torch.ones(2, 3))
    with pytest.raises(tk.Error, match="must be a plain dense tensor"):
        scaled(forbidden)
    x.untyped_storage().resize_(0)
    with pytest.raises(tk.Error, match="no storage"):
        scaled(x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_library_does_not_repeat_what_only_vmap_broadcast(requires_grad):
    rows, row = torch.ones(3, 11, requires_grad=requires_grad), torch.ones(11)
    for _ in range(4):
        assert torch.vmap(kernels.add, (0, None))(rows, row).eq(2).all()
    with pytest.raises(tk.Error, match="`b` must have shape"):
        kernels.add(rows.detach(), row)


def test_the_library_does_not_repeat_what_only_its_operator_took():
    narrow, wide = torch.ones(7, dtype=torch.float16), torch.ones(7)
    tk.gen.register_operators()
    for _ in range(4):
        assert torch.ops.shark_tk.add(narrow, wide).dtype is torch.float16
    assert kernels.add(narrow, wide).dtype is torch.float32
    assert repeated(lambda: kernels.add(wide, wide, out=wide.clone())).eq(2).all()


@libraries
@pytest.mark.thorough
def test_a_million_launches_leave_memory_and_reference_counts_as_they_were(convert):
    @tk.gen.kernel(1)
    def both(
        x: tkl.InputBuffer[N, T],
        n: tkl.f16,
        word: tkl.Const,
        y: tkl.OutputBuffer[N, T],
        z: tkl.OutputBuffer[N, T],
    ):
        y[:], z[:] = x[:] + n, len(word)

    x, y, word, number = convert(ramp(1, 4)), convert(ramp(1, 4)), "".join("ab"), 1.5
    row, watched = x[0], [x, y, word, number, NotImplemented, np.dtype("f4")]

    def launch(times):
        for _ in range(times):
            copy(x, y), scaled(x, factor=number)
        for _ in range(times // 100):
            both(row, number, word), copy(x, x)
        gc.collect()
        return list(map(sys.getrefcount, watched)), psutil.Process().memory_info().rss

    counts, memory = launch(1000)
    nones = sys.getrefcount(None)
    later, grown = launch(500_000)
    assert later == counts and abs(sys.getrefcount(None) - nones) < 1000
    assert grown - memory < 1 << 20
    result = scaled(x)
    assert sys.getrefcount(result) == 2


def test_new_sizes_are_recorded_at_once_only_while_such_sizes_repeat():
    kernel, original = scaled.bind({}), Launcher.launch

    def python_launches(size, calls):
        with mock.patch.object(Launcher, "launch", autospec=True, side_effect=original) as launch:
            for _ in range(calls):
                assert_array_equal(kernel(ramp(2, size)), 2 * ramp(2, size))
        return launch.call_count

    assert [python_launches(size, 4) for size in range(2, 7)] == [2, 2, 1, 1, 1]
    assert {python_launches(size, 1) for size in range(7, 40)} == {1}
    assert python_launches(40, 4) == 2


@pytest.mark.thorough
def test_many_shapes_leave_memory_flat():
    x = ramp(1, 6000, dtype=ml_dtypes.bfloat16)

    def launch(sizes):
        for size in sizes:
            for _ in range(3):
                scaled(x[:, :size])
        gc.collect()
        return tracemalloc.get_traced_memory()[1]

    launch([1])
    tracemalloc.start()
    try:
        assert launch(range(1, 1200)) * 1.5 > launch(range(1200, 4000))
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("cause", ["switched off", "cannot load"])
def test_the_vm_takes_over(tmp_path, cause):
    source = f"""
        import sys
        from shark_tk.native import abi
        from tests.launching import ramp, scaled

        if {cause == "cannot load"}:
            abi.SYS_MEMFD_CREATE = 99999
        print(*[scaled(ramp(1, 2)) for _ in range(3)], "iree.runtime" in sys.modules)
    """
    printed = run_python(tmp_path, source, SHARK_TK_NATIVE=int(cause != "switched off"))
    assert printed == "[[0. 2.]] [[0. 2.]] [[0. 2.]] True"


def test_a_kernel_that_is_dropped_is_unloaded():
    def mappings():
        gc.collect()
        return sum("shark_tk" in x.path for x in psutil.Process().memory_maps(grouped=False))

    def launch():
        @tk.gen.kernel(1)
        def dropped(y: tkl.OutputBuffer[tkl.i32]):
            y[...] = 4

        assert repeated(dropped) == 4
        return mappings()

    scaled(ramp(1, 1))
    assert launch() > mappings()
