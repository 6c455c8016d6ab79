"""Any layout gives what a clean array gives, and a wrong array is refused before any write."""

import gc
import mmap
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from examples.matmul import BK, BM, BN, matmul
from tests.launching import M, N, copy, ramp, scaled, two_outputs

small_matmul = matmul.bind({BM: 4, BN: 4, BK: 4})


def stepped(x, _):
    view = np.full((2 * x.shape[0], 3 * x.shape[1]), -1, x.dtype)[::2, 1::3]
    view[...] = x
    return view


def at_offset(x, offset):
    memory = np.zeros(x.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    view = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def mapped(x, folder, access="r+"):
    x.tofile(folder / "array")
    return np.memmap(folder / "array", x.dtype, access, shape=x.shape)


def field(x, _):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


WRITABLE = {
    "stepped": stepped,
    "reversed": lambda x, _: x[::-1, ::-1].copy()[::-1, ::-1],
    "fortran": lambda x, _: np.asfortranarray(x),
    "big-endian": lambda x, _: x.astype(">f4"),
    "mapped": mapped,
    "unaligned": lambda x, _: at_offset(x, 1),
    "element-aligned": lambda x, _: at_offset(x, 4),
    "field": field,
}
READ_ONLY = {
    "bytes": lambda x, _: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "mapped-read-only": lambda x, folder: mapped(x, folder, "r"),
}


def test_transposed_view(mode):
    y = np.zeros((3, 2), np.float32)
    copy(ramp(2, 3).T, y)
    assert y.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("layout", WRITABLE | READ_ONLY)
def test_input_layout(mode, layout, tmp_path):
    y = np.zeros((5, 37), np.float32)
    copy((WRITABLE | READ_ONLY)[layout](ramp(5, 37), tmp_path), y)
    assert_array_equal(y, ramp(5, 37))


@pytest.mark.filterwarnings("error")
def test_broadcast_input(mode):
    for x in np.broadcast_to(ramp(4), (3, 4)), np.broadcast_arrays(ramp(4), ramp(3, 1))[0]:
        y = np.zeros((3, 4), np.float32)
        copy(x, y)
        assert y.tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("layout", WRITABLE)
def test_output_layout(mode, layout, tmp_path):
    x = ramp(5, 37)
    y, z = stepped(0 * x, None), WRITABLE[layout](x + 1, tmp_path)
    two_outputs(x, y, z)
    assert_array_equal(y, x[::-1])
    assert_array_equal(z, 2 * x + 1)
    assert np.count_nonzero(y.base == -1) == y.base.size - y.size


def test_an_input_is_read_as_it_was_at_launch(mode):
    a = ramp(9, 9)
    small_matmul(a, np.eye(9, dtype=np.float32), a)
    assert_array_equal(a, ramp(9, 9))
    two_outputs(a, a, z := np.zeros_like(a))
    assert_array_equal(a, ramp(9, 9)[::-1])
    assert_array_equal(z, ramp(9, 9))


@pytest.mark.parametrize("shift", [-12, -11, -1, 1, 11, 12])
def test_an_input_that_partly_overlaps_the_output(mode, shift):
    memory = ramp(36)
    x, y = memory[12:24].reshape(4, 3), memory[12 + shift : 24 + shift].reshape(4, 3)
    two_outputs(x, y, np.zeros_like(x))
    assert_array_equal(y, 12 + ramp(4, 3)[::-1])


def test_overlapping_outputs_are_refused(mode):
    x, memory = ramp(2, 3), np.zeros(12, np.float32)
    two_outputs(x, memory[:6].reshape(2, 3), memory[6:].reshape(2, 3))
    memory[:] = 0
    for start in 0, 5:
        with pytest.raises(ValueError, match="`y` and `z` are both written"):
            two_outputs(x, memory[:6].reshape(2, 3), memory[start : start + 6].reshape(2, 3))
    repeated = np.lib.stride_tricks.as_strided(memory, (2, 3), (4, 4))
    with pytest.raises(ValueError, match="`y` is written, but some of its elements share"):
        copy(x, repeated)
    assert not memory.any()


def test_interleaved_outputs_do_not_overlap(mode):
    both = np.zeros((2, 6), np.float32)
    two_outputs(ramp(2, 3), both[:, ::2], both[:, 1::2])
    assert both.tolist() == [[3, 0, 4, 1, 5, 2], [0, 3, 1, 4, 2, 5]]


@pytest.mark.parametrize(
    ("z", "kind", "message"),
    [
        (ramp(2, 3, dtype=np.int64), TypeError, "`z` is declared as .*f32.* dtype is int64"),
        (ramp(2, 3, dtype=np.complex64), TypeError, "`z` .* complex64"),
        (ramp(2, 3, dtype=object), TypeError, "`z` .* object"),
        (ramp(6), ValueError, r"`z` .* of rank 2, but has shape \(6,\)"),
        (ramp(2, 4), ValueError, "dim 1 of `z` is 4.*N = 3 from dim 1 of `x`"),
        (READ_ONLY["bytes"](ramp(2, 3), None), ValueError, "`z` .* read-only"),
        (np.ma.array(ramp(2, 3)), TypeError, "`z` is a masked array"),
        ([[1.0] * 3] * 2, TypeError, "`z` is a buffer.*got list"),
        (np.float32(1), TypeError, "`z` is a buffer.*got float32"),
        (None, TypeError, "`z` is a buffer.*got None"),
    ],
)
def test_a_wrong_array_is_named_and_nothing_is_written(mode, z, kind, message):
    y = np.zeros((2, 3), np.float32)
    two_outputs(ramp(2, 3), y.copy(), y.copy())  # a good launch first must not weaken the checks
    with pytest.raises(kind, match=message) as caught:
        two_outputs(ramp(2, 3), y, z)
    assert isinstance(caught.value, tk.Error)
    assert not y.any()


def test_empty_arrays_with_run_time_dims(mode):
    c = np.ones((4, 4), np.float32)
    small_matmul(ramp(4, 0), ramp(0, 4), c)
    assert_array_equal(c, np.zeros((4, 4)))
    for shape in (0, 3), (3, 0), (0, 0):
        assert scaled(ramp(*shape)).shape == shape


def test_empty_arrays_with_constant_dims(mode):
    c = np.ones((4, 4), np.float32)
    small_matmul.bind({M: 4, N: 4, tkl.sym.K: 0})(ramp(4, 0), ramp(0, 4), c)
    assert_array_equal(c, np.zeros((4, 4)))
    for rows, columns in (0, 3), (3, 0):
        assert scaled.bind({M: rows, N: columns})(ramp(rows, columns)).shape == (rows, columns)


def test_rank_zero_buffers(mode):
    @tk.gen.kernel(1)
    def step(
        x: tkl.InputBuffer[tkl.f32], total: tkl.KernelBuffer[tkl.f32], old: tkl.OutputBuffer[tkl.i8]
    ):
        old[()] = total[()]
        total[...] = total[...] + x[()]

    for total in np.array(5, np.float32), np.array(5, ">f4"):
        old = step(np.array(1.5, np.float32), total)
        assert (old.shape, old.dtype, old, total) == ((), np.int8, 5, 6.5)


def test_a_first_launch_lets_go_of_its_arrays_with_no_garbage_collection():
    @tk.gen.thread(1)
    def fill(y: tkl.KernelBuffer[M, N, tkl.i8]):
        y[:, :] = 1

    y = np.zeros((2, 3), np.int8)
    reference = weakref.ref(y)
    gc.disable()
    try:
        fill(y)
        del y
        assert reference() is None
    finally:
        gc.enable()


def test_offsets_beyond_31_bits():
    @tk.gen.thread(1)
    def last_row(y: tkl.KernelBuffer[M, N, tkl.i8]):
        y[M - 1, :] = 1

    # A private mapping takes memory only for the pages that are written.
    with mmap.mmap(-1, 65537 * 32768, mmap.MAP_PRIVATE) as memory:
        y = np.frombuffer(memory, np.int8).reshape(65537, 32768)
        last_row(y)
        is_filled, others = y[-1].all(), np.count_nonzero(y[:-1, ::4096])
        del y
    assert is_filled
    assert others == 0


def test_a_contiguous_launch_copies_nothing():
    from shark_tk.runtime.devices import cpu

    def allocated_by_iree():
        counts = [x.hal.allocator.statistics for x in cpu._connections.values()]
        return sum(x["host_bytes_allocated"] + x["device_bytes_allocated"] for x in counts)

    def peak_bytes(x, y):
        copy(x, y)
        tracemalloc.start()
        try:
            copy(x, y)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    x, y = ramp(1000, 1000), np.zeros((1000, 1000), np.float32)
    x.flags.writeable = False
    before = allocated_by_iree()
    assert peak_bytes(x, y) < x.nbytes / 100
    assert_array_equal(y, x)
    misaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    assert peak_bytes(misaligned, y) >= x.nbytes
    assert allocated_by_iree() == before


class OnlyDLPack:
    def __init__(self, array, device=1):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device, 0


class WithNamespace(OnlyDLPack):
    def __array_namespace__(self):
        return WithNamespace

    @staticmethod
    def asarray(array):
        return WithNamespace(array)


def test_arrays_with_only_dlpack(mode):
    for y in np.zeros((3, 2), np.float32), np.zeros((2, 3), np.float32).T:
        copy(OnlyDLPack(ramp(2, 3).T), OnlyDLPack(y))
        assert y.tolist() == [[0, 3], [1, 4], [2, 5]]
    result = scaled(WithNamespace(ramp(1, 3)))
    assert isinstance(result, WithNamespace)
    assert np.from_dlpack(result).tolist() == [[0, 2, 4]]


def test_dlpack_arrays_that_are_refused(mode):
    y = np.zeros((2, 3), np.float32)
    with pytest.raises(tk.Error, match="`x` is on DLPack device type 4"):
        copy(OnlyDLPack(ramp(2, 3), device=4), y)
    with pytest.raises(tk.Error, match="`x` cannot be read through DLPack"):
        copy(OnlyDLPack(ramp(2, 3, dtype=ml_dtypes.bfloat16)), y)
    y.flags.writeable = False
    with pytest.raises(tk.Error, match=r"`y` .* read-only"):
        copy(ramp(2, 3), OnlyDLPack(y))
    assert not y.any()
