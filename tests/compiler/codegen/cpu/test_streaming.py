"""Streaming stores, on a target whose cache is so small that test arrays outgrow it."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.codegen.cpu import memory
from shark_tk.targets import cpu
from tests.compiler.codegen.cpu.support import AVX2, integers, runnable
from tests.schedules import schedule_of

M, N = tkl.sym.M, tkl.sym.N
T = tkl.DTypeVar("T")
CACHE = 96 << 10


@pytest.fixture
def small_cache(monkeypatch):
    """Gives a context for a target with that cache. Without AVX-512, LLVM splits its vectors."""

    def context(name=AVX2, identity=""):
        like = cpu.NAMED[name if cpu.NAMED[name].runs_here() else AVX2]
        facts = {"flags": like.flags, "needs": like.needs, "has_avx512": like.has_avx512}
        target = dataclasses.replace(
            cpu.NAMED[name], last_level_cache_bytes=CACHE, identity=identity, **facts
        )
        monkeypatch.setitem(cpu.NAMED, name, target)
        return runnable(name)

    return context


@pytest.fixture
def negating(monkeypatch, small_cache):
    """A context in which a streaming store negates its floats, and so shows where it has been."""
    stream = memory.Pointer.stream
    monkeypatch.setattr(memory.Pointer, "stream", lambda self, x, at: stream(self, -x, at))
    return small_cache(identity="negating")


def placed(shape, dtype=np.float32, offset=0):
    """An array `offset` elements after the start of a cache line, and its surroundings."""
    count, size = np.prod(shape), np.dtype(dtype).itemsize
    whole = np.full(count + 256, 99, dtype)
    first = 64 + -whole[64:].ctypes.data % 64 // size + offset
    return whole[first : first + count].reshape(shape), (whole[:first], whole[first + count :])


def _shifted_rows(
    x: tkl.InputBuffer[M, N, T], doubled: tkl.OutputBuffer[M, N, T], out: tkl.OutputBuffer[M, N, T]
):
    row = x[tkl.program_id(0), :]
    doubled[tkl.program_id(0), :] = row + row
    out[tkl.program_id(0), :] = row - tkl.max(row)


@pytest.fixture
def shifted_rows():
    """A new kernel, since one remembers its launches by the target's name."""
    return tk.gen.thread(M)(_shifted_rows)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        (np.float32, AVX2),
        (np.float32, "cpu:x86-64-v4"),
        (np.float64, AVX2),
        (ml_dtypes.bfloat16, AVX2),
        (np.int8, AVX2),
    ],
)
def test_rows_of_any_length_and_alignment_are_stored_whole(
    shifted_rows, small_cache, dtype, target
):
    piece = 16 // np.dtype(dtype).itemsize
    with small_cache(target) as context:
        for length in (128 * piece, 129 * piece, 135 * piece, 135 * piece + 1):
            for offset in (0, 1, piece):
                x = integers(40, length, dtype=dtype)
                (doubled, round_one), (out, round_other) = (
                    placed(x.shape, dtype, offset) for _ in range(2)
                )
                shifted_rows(x, doubled, out)
                np.testing.assert_array_equal(doubled, x + x)
                np.testing.assert_array_equal(out, x - x.max(1, keepdims=True))
                assert all((part == 99).all() for part in (*round_one, *round_other))
    assert "vmovntps" in context.launches[0].mlir
    assert "sfence" in context.launches[0].mlir


@pytest.mark.parametrize(
    ("shape", "offset", "signs"),
    [
        ((15, 516), 0, (1, 1)),  # the input and one output leave room
        ((16, 516), 0, (-1, 1)),
        ((32, 516), 4, (-1, -1)),  # the input alone leaves none
        ((32, 516), 1, (1, 1)),
        ((64, 508), 0, (1, 1)),
        ((32, 517), 0, (1, 1)),
    ],
)
def test_the_output_that_is_stored_last_stays_cached_longest(
    shifted_rows, negating, shape, offset, signs
):
    x, (doubled, _), (out, _) = integers(*shape), *(placed(shape, offset=offset) for _ in range(2))
    with negating:
        shifted_rows(x, doubled, out)
    np.testing.assert_array_equal(doubled, signs[0] * 2 * x)
    np.testing.assert_array_equal(out, signs[1] * (x - x.max(1, keepdims=True)))


def test_a_few_rows_of_large_arrays_are_not_streamed(negating):
    @tk.gen.thread(tkl.sym.K)
    def copy_rows(
        x: tkl.InputBuffer[M, N],
        rows: tkl.InputBuffer[tkl.sym.K, tkl.i32],
        out: tkl.OutputBuffer[M, N],
    ):
        row = rows[tkl.program_id(0)]
        out[row, :] = x[row, :]

    x, (out, _) = integers(64, 512), placed((64, 512))
    with negating:
        for count, sign in [(8, 1), (64, -1)]:
            copy_rows(x, np.arange(count, dtype=np.int32), out)
            np.testing.assert_array_equal(out[:count], sign * x[:count])


def test_a_later_store_to_the_same_place_wins(small_cache):
    @tk.gen.thread(M)
    def overwritten(x: tkl.InputBuffer[M, N], out: tkl.OutputBuffer[M, N]):
        i = tkl.program_id(0)
        out[i, :] = x[i, :]
        if x[i, 0] > 0:
            out[i, :] = x[i, :] + 1

    x, (out, _) = integers(40, 520), placed((40, 520))
    with small_cache():
        overwritten(x, out)
    np.testing.assert_array_equal(out, x + (x[:, :1] > 0))
    assert "stores to out: streamed" in schedule_of(overwritten, x, out, target=AVX2)


def test_a_costly_row_and_a_view_are_streamed(small_cache):
    @tk.gen.thread(M)
    def softmax(x: tkl.InputBuffer[M, N], out: tkl.OutputBuffer[M, N]):
        e = tkl.exp(x[tkl.program_id(0), :])
        out[tkl.program_id(0), :] = e / tkl.sum(e)

    x, out = integers(40, 520), np.zeros((40, 600), np.float32)
    with small_cache() as context:
        softmax(x, out[:, 8:528])
    e = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out[:, 8:528], e / e.sum(1, keepdims=True), rtol=2e-6)
    assert not out[:, :8].any() and not out[:, 528:].any()
    assert "vmovntps" in context.launches[0].mlir


def test_stores_that_would_leave_parts_of_lines_are_never_streamed(small_cache):
    @tk.gen.thread(M)
    def parts(
        x: tkl.InputBuffer[M, N],
        whole: tkl.OutputBuffer[M, N],
        masked: tkl.OutputBuffer[M, N],
        columns: tkl.OutputBuffer[N, M],
        updated: tkl.KernelBuffer[M, N],
    ):
        i = tkl.program_id(0)
        tkl.store(masked, (i, 0), x[i, :], where=x[i, :] > 0)
        columns[:, i] = x[i, :]
        updated[i, :] += 1
        whole[i, :] = x[i, :] - tkl.max(x[i, :])

    x = integers(40, 520)
    whole, masked, updated, columns = *np.zeros((3, 40, 520), np.float32), x.T.copy() * 0
    with small_cache():
        parts(x, whole, masked, columns, updated)
    np.testing.assert_array_equal(whole, x - x.max(1, keepdims=True))
    np.testing.assert_array_equal(masked, np.maximum(x, 0))
    np.testing.assert_array_equal(columns, x.T)
    np.testing.assert_array_equal(updated, 1)
    schedule = schedule_of(parts, x, whole, masked, columns, updated, target=AVX2)
    assert schedule.count("streamed") == schedule.count("stores to whole: streamed") == 1
