"""Packed operands that a thread keeps for its later programs. Only a plain call keeps them."""

import re

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.codegen.common.simd import constant
from shark_tk.compiler.codegen.cpu import emit_operand_caches
from shark_tk.runtime.devices.threads import num_threads
from tests.compiler.codegen.cpu.support import integers
from tests.schedules import schedule_of

M, N, K, L = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.L
BM, BN, BK = 32, 64, 64
GRID = tkl.cdiv(M, BM), tkl.cdiv(N, BN)


def keys(kernel, *args):
    return re.findall(r"kept for later programs, by \((.*)\)", schedule_of(kernel, *args))


def corner():
    return tkl.program_id(0) * BM, tkl.program_id(1) * BN


def product(a, b, m, n, start=0):
    total = 0.0
    for k in range(start, K, BK):
        total = tkl.dot(a[m : m + BM, k : k + BK], b[k : k + BK, n : n + BN], total)
    return total


def _batched(
    a: tkl.InputBuffer[..., M, K], b: tkl.InputBuffer[..., K, N], out: tkl.OutputBuffer[..., M, N]
):
    tkl.store(out, corner(), product(a, b, *corner()))


batched = tk.gen.kernel(*GRID)(_batched)


@pytest.fixture(params=[1, 2])
def threads(request):
    before = num_threads()
    tk.set_num_threads(request.param)
    yield
    tk.set_num_threads(before)


@pytest.mark.usefixtures("threads")
def test_each_program_and_each_launch_multiplies_its_own_operands():
    # One row of programs, an edge that is skinny, and more iterations than are kept.
    for m, k, n in [(30, 200, 130), (97, 130, 200), (300, 64, 64), (70, 66 * BK + 5, 70)]:
        a, b = integers(3, m, k), integers(3, k, n)
        for _ in range(3):
            b += 1
            np.testing.assert_array_equal(batched(a, b), a @ b)
            np.testing.assert_array_equal(batched(a[2], b[2]), a[2] @ b[2])
    assert keys(batched, a, b) == ["pid1, pid2, %i0"]
    assert "grid: pid0, pid1, pid2 (fastest first)" in schedule_of(batched, a, b)


@pytest.mark.parametrize("threads", [1], indirect=True)
def test_only_the_first_program_of_a_column_packs(threads, monkeypatch, tmp_path):
    """Packing is made to leave its program's row, from 1, in the corner of each block."""
    packed = emit_operand_caches.OperandCaches.packed

    def with_a_mark(self, slot, pack):
        def marked():
            pack()
            if slot in self._caches:
                (row,) = (x for var, x in self._evaluator.variables.items() if var.name == "pid0")
                start = constant(self._memory.offset_of(slot))
                self._memory.store(slot, start, (row + 1).to(slot.dtype), None)

        return packed(self, slot, marked)

    monkeypatch.setattr(emit_operand_caches.OperandCaches, "packed", with_a_mark)
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path))
    a, b = np.ones((4 * BM, 3 * BK), np.float32), np.zeros((3 * BK, 2 * BN), np.float32)
    result = tk.gen.kernel(*GRID)(_batched)(a, b)
    np.testing.assert_array_equal(result[:, ::BN], 3)


@pytest.mark.usefixtures("threads")
def test_a_loop_whose_start_differs_among_programs():
    @tk.gen.kernel(*GRID)
    def upper(a: tkl.InputBuffer[M, K], b: tkl.InputBuffer[K, N], out: tkl.OutputBuffer[M, N]):
        m, n = corner()
        tkl.store(out, (m, n), product(a, b, m, n, start=m))

    a, b = integers(160, 300), integers(300, 100)
    kept = np.arange(300) >= np.arange(160)[:, None] // BM * BM
    np.testing.assert_array_equal(upper(a, b), a * kept @ b)
    assert keys(upper, a, b) == ["pid1, %i0"]


@pytest.mark.usefixtures("threads")
def test_an_operand_that_data_or_an_outer_loop_chooses_is_not_kept():
    @tk.gen.thread(*GRID)
    def routed(
        a: tkl.InputBuffer[M, K],
        b: tkl.InputBuffer[K, L],
        first: tkl.InputBuffer[M, tkl.i32],
        out: tkl.OutputBuffer[M, N],
    ):
        m, n = corner()
        tkl.store(out, (m, n), product(a, b, m, n + first[m]))

    @tk.gen.kernel(GRID[0])
    def by_rows(a: tkl.InputBuffer[M, K], b: tkl.InputBuffer[K, N], out: tkl.OutputBuffer[M, N]):
        m = tkl.program_id(0) * BM
        for n in range(0, N, BN):
            tkl.store(out, (m, n), product(a, b, m, n))

    a, b, first = integers(96, 130), integers(130, 200), np.arange(96, dtype=np.int32)
    out = np.empty((96, 128), np.float32)
    routed(a, b, first, out)
    for m in range(0, 96, BM):
        np.testing.assert_array_equal(out[m : m + BM], a[m : m + BM] @ b[:, m : m + 128])
    np.testing.assert_array_equal(by_rows(a, b), a @ b)
    assert keys(routed, a, b, first, out) == keys(by_rows, a, b) == []


def test_an_operand_that_the_kernel_writes_is_not_kept():
    @tk.gen.thread(*GRID)
    def marking(a: tkl.InputBuffer[M, K], b: tkl.KernelBuffer[K, N], out: tkl.OutputBuffer[M, N]):
        m, n = corner()
        tkl.store(out, (m, n), product(a, b, m, n))
        b[0, n] = 7.0

    a, b, out = integers(BM, 130), integers(130, 100), np.empty((BM, 100), np.float32)
    expected = a @ b
    marking(a, b, out)
    np.testing.assert_array_equal(out, expected)
    assert keys(marking, a, b, out) == []
