"""Products by dot-product instructions. Integers are exact, whatever their signs and layouts."""

import dataclasses
import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from shark_tk.compiler.codegen.common import simd
from shark_tk.compiler.codegen.cpu import dot_instructions
from shark_tk.ir import dtypes
from shark_tk.targets import cpu
from tests.compiler.codegen.cpu.support import AVX2, integers, rng
from tests.compiler.codegen.gpu import tools
from tests.fuzz.guarded import Guarded
from tests.launching import K, M, N
from tests.schedules import schedule_of

BM, BN, BK = tkl.sym.BM, tkl.sym.BN, tkl.sym.BK
T, W, R = map(tkl.DTypeVar, "TWR")
AVX512, VNNI, BF16 = "cpu:x86-64-v4", "cpu:x86-64-v4-vnni", "cpu:x86-64-v4-vnni-bf16"
AVX2_VNNI = "cpu:x86-64-v3-vnni"
bf16, thorough = ml_dtypes.bfloat16, pytest.mark.thorough
# Whole blocks, ragged ones, and few enough rows or columns for each skinny form.
SHAPES = [(96, 256, 160), (53, 203, 107), (1, 130, 70), (7, 3, 5), (70, 67, 2), (9, 0, 20)]


def blocked(blocks=(48, 80, 64), transposed=""):
    """A new kernel. `transposed` names the operands that are stored so."""
    swaps_a, swaps_b = "a" in transposed, "b" in transposed

    @tk.gen.thread(tkl.cdiv(M, BM), tkl.cdiv(N, BN))
    def matmul(
        a: tkl.InputBuffer[K, M, T] if swaps_a else tkl.InputBuffer[M, K, T],
        b: tkl.InputBuffer[N, K, W] if swaps_b else tkl.InputBuffer[K, N, W],
        c: tkl.OutputBuffer[M, N, R],
    ):
        m, n = tkl.program_id(0) * BM, tkl.program_id(1) * BN
        total = tkl.constant((BM, BN), c.dtype, 1)
        for k in range(0, K, BK):
            left = a[k : k + BK, m : m + BM].T if swaps_a else a[m : m + BM, k : k + BK]
            total += left @ (b[n : n + BN, k : k + BK].T if swaps_b else b[k : k + BK, n : n + BN])
        c[m : m + BM, n : n + BN] = total

    return matmul.bind(dict(zip((BM, BN, BK), blocks, strict=True)))


def extremes(shape, dtype):
    """Half of them are the dtype's least or greatest, where a saturating instruction would err."""
    if dtype is bf16:
        return integers(*shape, dtype=bf16)
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = rng.integers(least, greatest + 1, shape)
    return np.where(rng.random(shape) < 0.5, values, rng.choice([least, greatest], shape)).astype(
        dtype
    )


def check(kernel, left, right, transposed=""):
    """Returns the last launch's arguments."""
    for m, k, n in SHAPES:
        a, b = extremes((m, k), left), extremes((k, n), right)
        c = np.zeros((m, n), np.float32 if left is bf16 else np.int32)
        stored = (x.T if name in transposed else x for name, x in (("a", a), ("b", b)))
        guarded = [Guarded(np.ascontiguousarray(x), at_end=True) for x in stored]
        kernel(*(x.array for x in guarded), c)
        assert_array_equal(c, (a.astype(np.int64) @ b.astype(np.int64) + 1).astype(c.dtype))
    return np.ones((64, 64), left), np.ones((64, 64), right), np.zeros((64, 64), c.dtype)


def by_definition(instruction, a, b, total):
    """What Intel's manual says each instruction does."""
    kinds = dot_instructions.operand_dtypes(instruction)
    for shift in range(32 - kinds[0].bits, -1, -kinds[0].bits):
        if kinds[0].is_float:
            factors = ((x >> shift << 16).bitcast(dtypes.f32) for x in (a, b))
        else:
            factors = (
                (x >> shift).to(y).to(dtypes.i32) for x, y in zip((a, b), kinds, strict=True)
            )
        total = simd.multiply_add(*factors, total)
    return total


@pytest.fixture
def on_target(monkeypatch, tmp_path):
    """Gives a context for a target. If this machine lacks its instructions, they are emulated."""

    def context(name):
        target = cpu.NAMED[name]
        if not target.runs_here():
            host = cpu.host()
            flags = {"flags": host.flags, "needs": (), "has_avx512": False, "identity": "emulated"}
            monkeypatch.setitem(cpu.NAMED, name, dataclasses.replace(target, **flags))
            monkeypatch.setattr(dot_instructions, "emit", by_definition)
            monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path))
        return tk.gen.TestLaunchContext(target=name)

    return context


def instruction_in(schedule):
    return re.search(r"by llvm\.x86\.\w+\.(\w+)", schedule)[1]


BYTES = list(itertools.product([np.int8, np.uint8], repeat=2))


@pytest.mark.parametrize(
    ("target", "left", "right", "transposed", "instruction"),
    [
        (VNNI, np.int8, np.int8, "", "vpdpbusd"),
        (VNNI, np.uint8, np.uint8, "b", "vpdpbusd"),
        (AVX2, np.int8, np.uint8, "b", "pmadd"),
        (BF16, bf16, bf16, "", "dpbf16ps"),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                *((VNNI, *pair, x, "vpdpbusd") for pair in BYTES for x in ("a", "ab")),
                (VNNI, np.uint8, np.int8, "", "vpdpbusd"),
                (VNNI, np.int8, np.int8, "b", "vpdpbusd"),
                (VNNI, np.int16, np.int8, "", "pmaddw"),
                (AVX2_VNNI, np.int8, np.int8, "", "vpdpbusd"),
                (AVX2_VNNI, np.int8, np.int8, "ab", "vpdpbusd"),
                (AVX512, np.int16, np.int16, "b", "pmaddw"),
                (AVX2, np.int16, np.int16, "a", "pmadd"),
                (BF16, bf16, bf16, "b", "dpbf16ps"),
            ]
        ),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_each_instruction_sign_and_layout(on_target, target, left, right, transposed, instruction):
    kernel = blocked(transposed=transposed)
    with on_target(target):
        arguments = check(kernel, left, right, transposed)
    assert instruction_in(schedule_of(kernel, *arguments, target=target)) == instruction


@pytest.mark.parametrize(
    "blocks",
    [(13, 37, 45), *(pytest.param(x, marks=thorough) for x in [(256, 256, 256), (100, 3, 70)])],
    ids=str,
)
def test_blocks_of_any_size(on_target, blocks):
    kernel = blocked(blocks)
    with on_target(VNNI):
        arguments = check(kernel, np.int8, np.int8)
    assert "vpdpbusd.512, with signs flipped" in schedule_of(kernel, *arguments, target=VNNI)


def test_operands_that_are_computed_padded_or_read_again(on_target):
    @tk.gen.kernel(1)
    def products(x: tkl.InputBuffer[32, 70, tkl.i8], y: tkl.OutputBuffer[4, 32, 32, tkl.i32]):
        weights = x[:, :32]
        y[0] = tkl.bitcast(x[:, :16], tkl.i4) @ (weights > 0)
        y[1] = tkl.load(x, (0, 50), (32, 32), pad=-7) @ tkl.load(x, (9, 0), (32, 32), pad=3)
        y[2] = tkl.to_dtype(x[:, 1:33] @ x[:, 2:34], tkl.i8) @ x[:, ::-2][:, :32]
        wide = tkl.to_dtype(x[:, 3:35], tkl.i32)
        y[3] = tkl.dot(wide, wide * 300, wide)

    x = extremes((32, 70), np.int8)
    with tk.gen.DebugLaunchContext():
        expected = products(x)
    with on_target(VNNI):
        assert_array_equal(products(x), expected)
    assert schedule_of(products, x, target=VNNI).count("vpdpbusd") >= 2


@thorough
def test_an_infinity_or_nan_spoils_only_its_own_row_or_column(on_target):
    a, b = integers(20, 33, dtype=bf16), integers(33, 40, dtype=bf16)
    a[3, 32], b[0, 7], c = np.inf, np.nan, np.zeros((20, 40), np.float32)
    with on_target(BF16), np.errstate(invalid="ignore"):
        blocked((32, 48, 33))(a, b, c)
        assert_array_equal(c, (a.astype(np.float32)[:, :, None] * b.astype(np.float32)).sum(1) + 1)


@pytest.mark.parametrize(
    ("target", "dtype", "pattern"),
    [
        (BF16, bf16, r"vdpbf16ps\s.*zmm"),
        pytest.param(AVX2_VNNI, np.int8, r"\{vex\}\s+vpdpbusd\s.*ymm", marks=thorough),
        pytest.param(VNNI, np.int8, r"vpdpbusd\s.*zmm", marks=thorough),
        pytest.param(AVX2, np.int8, r"vpmaddwd\s.*ymm", marks=thorough),
    ],
)
def test_the_instruction_reaches_the_assembly(target, dtype, pattern, tmp_path):
    x, c = np.ones((8, 8), dtype), np.zeros((8, 8), np.float32 if dtype is bf16 else np.int32)
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        blocked()(x, x, c)
    assert len(re.findall(pattern, tools.assembly(context.launches[0], tmp_path))) >= 12


@thorough
def test_an_exported_kernel_needs_a_new_instruction_only_if_its_target_is_named(tmp_path):
    if not cpu.NAMED[VNNI].runs_here():
        pytest.skip("this CPU has no VNNI")
    for name, expected in (None, AVX512), (VNNI, VNNI):
        kernel = blocked().bind({T: tkl.i8, W: tkl.i8, R: tkl.i32})
        kernel.export(tmp_path / "matmul.vmfb", name)
        loaded = tk.load(tmp_path / "matmul.vmfb")
        check(loaded, np.int8, np.int8)
        assert f" for {expected}, " in repr(loaded)


def test_an_operand_that_a_loop_also_carries():
    @tk.gen.kernel(1)
    def kernel(x: tkl.InputBuffer[3, 4, 4], y: tkl.OutputBuffer[4, 4]):
        total = last = tkl.zeros((4, 4))
        for i in tkl.range(3):
            last = x[i] + 1
            total += last @ x[0]
        y[:, :] = total + last

    x = np.arange(48, dtype=np.float32).reshape(3, 4, 4)
    np.testing.assert_array_equal(kernel(x), ((x + 1) @ x[0]).sum(0) + x[2] + 1)


def bit_field(words, offset, kind):
    """`kind` is a dtype, a mask, or None for all the bits that are left."""
    if isinstance(kind, int):
        return words >> offset & kind
    return tkl.to_dtype(tkl.to_dtype(words >> offset, kind or tkl.i32), tkl.i32)


@pytest.mark.parametrize("target", [AVX2, pytest.param(AVX512, marks=thorough)])
def test_products_of_both_halves_of_words(on_target, target):
    halves = (0, tkl.i16), (16, None)
    pairs = [
        halves,
        ((4, tkl.i4), (20, tkl.i4)),
        ((12, tkl.i4), (28, None)),
        ((8, tkl.u8), (24, 255)),
        ((1, 32767), (17, 32767)),
    ]
    near_misses = [
        ((0, tkl.u16), (16, tkl.u16)),
        ((0, 65535), (16, None)),
        ((13, tkl.i4), (29, tkl.i4)),
        ((4, tkl.i4), (20, tkl.u4)),
        ((4, tkl.i4), (16, tkl.i4)),
        ((0, 5), (16, 5)),
        ((16, None), (0, tkl.i16)),
    ]
    forms = len(pairs + near_misses)

    @tk.gen.kernel(1)
    def sums(x: tkl.InputBuffer[2, N, tkl.i32], y: tkl.OutputBuffer[forms, 2, N, tkl.i32]):
        for n, fields in enumerate(pairs + near_misses):
            a, b = (bit_field(x[0], *each) for each in halves)
            c, d = (bit_field(x[1], *each) for each in fields)
            y[n, 0], y[n, 1] = b * d + a * c, x[0] + a * c + d * b

    x = extremes((2, 2 * 150), np.int16).view(np.int32)
    with tk.gen.DebugLaunchContext():
        expected = sums(x)
    with on_target(target):
        assert_array_equal(sums(x), expected)


@pytest.mark.parametrize(
    ("target", "pattern"),
    [(AVX2, r"vpmaddwd\s.*ymm"), pytest.param(AVX512, r"vpmaddwd\s.*zmm", marks=thorough)],
)
def test_the_librarys_quantized_rows_pair_their_products(target, pattern, tmp_path):
    packed = kernels.pack_int4(np.ones((64, 64), np.float32))
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        kernels.matmul(np.ones((1, 64), np.float32), packed, quantize_a=True)
    assembly = tools.assembly(context.launches[-1], tmp_path)
    assert len(re.findall(pattern, assembly)) >= 16 and "vpmulld" not in assembly
