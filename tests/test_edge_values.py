"""Values that kernel languages have got wrong, compiled and in the debugger."""

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, KernelBuffer, OutputBuffer

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K


def test_integer_division_is_pythons_and_never_traps(mode):
    @tk.gen.kernel(1)
    def divide(
        a: InputBuffer[N, tkl.i32], b: InputBuffer[N, tkl.i32], out: OutputBuffer[2, N, tkl.i32]
    ):
        out[0], out[1] = a[:] // b[:], a[:] % b[:]

    least = -(2**31)
    quotients, remainders = divide(np.int32([-7, 7, 1, least]), np.int32([2, -2, 0, -1]))
    assert quotients.tolist() == [-4, -4, 0, least]
    assert remainders.tolist() == [1, -1, 0, 0]


def test_the_power_minus_one_half_at_special_values(mode):
    @tk.gen.kernel(1)
    def power(x: InputBuffer[N, tkl.f32], y: OutputBuffer[N, tkl.f32]):
        y[:] = x[:] ** -0.5

    found = power(np.float32([-0.0, 0, -np.inf, np.inf, -1, np.nan, 4]))
    np.testing.assert_allclose(found, [np.inf, np.inf, 0, 0, np.nan, np.nan, 0.5], rtol=5e-7)


def test_extremes_and_reductions(mode):
    @tk.gen.kernel(1)
    def reduce(
        special: InputBuffer[2, tkl.f32],
        negative: InputBuffer[N, tkl.f32],
        table: InputBuffer[2, 3, tkl.f32],
        tied: InputBuffer[K, tkl.f32],
        greatest: OutputBuffer[3, tkl.f32],
        columns: OutputBuffer[3, tkl.f32],
        position: OutputBuffer[tkl.index],
    ):
        nan, one = special[:]
        greatest[0], greatest[1] = tkl.maximum(nan, one), tkl.maximum(one, nan)
        greatest[2] = tkl.max(negative[:])
        columns[:] = tkl.sum(table[:], axis=0)
        position[()] = tkl.argmax(tied[:])

    arrays = [np.nan, 1], [-3, -2], [[1, 2, 3], [10, 20, 30]], [1, 5, 5, 2]
    greatest, columns, position = reduce(*map(np.float32, arrays))
    np.testing.assert_array_equal(greatest, [np.nan, np.nan, -2])
    assert columns.tolist() == [11, 22, 33]
    assert position == 1


def test_softmax_of_very_negative_values(mode):
    @tk.gen.kernel(M)
    def softmax(x: InputBuffer[M, K, tkl.f32], y: OutputBuffer[M, K, tkl.f32]):
        i = tkl.program_id(0)
        e = tkl.exp(x[i] - tkl.max(x[i]))
        y[i] = e / tkl.sum(e)

    x = np.float32([[-200, -201, -203.5], [-199, -210, -200]])
    e = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(softmax(x), e / e.sum(1, keepdims=True), rtol=1e-6)


def test_narrow_wide_and_boolean_values(mode):
    @tk.gen.kernel(1)
    def convert(
        narrow: InputBuffer[tkl.bf16],
        ones: InputBuffer[16, 16, tkl.bf16],
        zero: InputBuffer[tkl.f64],
        integers: InputBuffer[4, tkl.i32],
        square: OutputBuffer[tkl.f32],
        product: OutputBuffer[16, 16, tkl.f32],
        huge: OutputBuffer[tkl.f64],
        truths: OutputBuffer[4, tkl.bool],
    ):
        square[()] = narrow[()] * narrow[()]
        product[:] = tkl.dot(ones[:], ones[:])
        huge[()] = zero[()] + 1e60
        truths[:] = integers[:]

    square, product, huge, truths = convert(
        np.array(1.0859375, ml_dtypes.bfloat16),
        np.ones((16, 16), ml_dtypes.bfloat16),
        np.zeros(()),
        np.int32([0, 1, 256, 512]),
    )
    assert square == 1.1796875
    assert (product == 16).all()
    assert huge == 1e60
    assert truths.view(np.uint8).tolist() == [0, 1, 1, 1]


@tk.gen.kernel(1)
def variance(x: InputBuffer[N, tkl.f32], out: OutputBuffer[tkl.f32], is_masked: tkl.Const):
    tile = tkl.load(x, (0,), (4,))
    mask = tkl.arange(4) < N if is_masked else None
    mean = tkl.sum(tile, where=mask) / N
    out[()] = tkl.sum((tile - mean) ** 2, where=mask) / N


def test_variance_of_a_ragged_tile(mode):
    assert variance(np.float32([1, 2, 3]), True) == pytest.approx(2 / 3)


def test_the_debugger_warns_of_an_unmasked_variance():
    with tk.gen.DebugLaunchContext(), pytest.warns(tk.KernelWarning, match="changes this reduc"):
        assert variance(np.float32([1, 2, 3]), False) == 2


def test_indexing_and_broadcasting(mode):
    @tk.gen.kernel(M)
    def index(
        t: InputBuffer[3, tkl.i32],
        x: InputBuffer[M, N, tkl.i32],
        wrapped: OutputBuffer[M, 4, tkl.i32],
        last: OutputBuffer[M, tkl.i32],
        cube: OutputBuffer[M, 4, 4, 4, tkl.i32],
    ):
        i = tkl.program_id(0)
        wrapped[i] = t[tkl.arange(4) % 3]
        last[i] = x[i, -1]
        cube[i] = tkl.broadcast_in_dim(tkl.load(x, (i, 0), (4,)), (4, 4, 4), (0,))

    x = np.arange(10, dtype=np.int32).reshape(2, 5)
    wrapped, last, cube = index(np.int32([10, 20, 30]), x)
    assert wrapped.tolist() == [[10, 20, 30, 10]] * 2
    assert last.tolist() == [4, 9]
    np.testing.assert_array_equal(cube, np.broadcast_to(x[:, :4, None, None], cube.shape))


@pytest.mark.parametrize("width", [8, N])
def test_a_tile_of_eight_does_not_fit_a_slice_of_two(mode, width):
    @tk.gen.thread(M)
    def overflow(y: OutputBuffer[M, width, tkl.f32]):
        y[tkl.program_id(0), 0:2] = tkl.arange(8)

    y = np.zeros((2, 8), np.float32)
    with pytest.raises(ValueError, match=r"`y` has shape \(8,\).*shape \(2,\)"):
        overflow(y)
    assert not y.any()


def test_a_store_leaves_a_loaded_tile_alone(mode):
    @tk.gen.kernel(M)
    def move(buf: KernelBuffer[M, N, tkl.f32], out: OutputBuffer[M, N, tkl.f32]):
        i = tkl.program_id(0)
        a = buf[i, :]
        buf[i, :] = 0
        out[i, :] = a

    buf = np.float32([[1, 2, 3], [4, 5, 6]])
    assert move(buf).tolist() == [[1, 2, 3], [4, 5, 6]]
    assert not buf.any()


def test_loops_swap_and_see_outer_values(mode):
    @tk.gen.kernel(1)
    def loop(x: InputBuffer[2, 3, tkl.i32], out: OutputBuffer[4, 3, tkl.i32], trips: K):
        @tkl.for_loop(0, K, init_args=[x[0], x[1]])
        def swapped(_, a, b):
            return b, a

        outer = x[0]

        @tkl.for_loop(0, K, init_args=[x[1], tkl.arange(3)])
        def products(_, inner, tile):
            return outer * inner, K * tile

        for row, tile in enumerate([*swapped, *products]):
            out[row] = tile

    a, b = x = np.int32([[1, 2, 3], [4, 5, 6]])
    for trips in range(4):
        pair = (b, a) if trips % 2 else (a, b)
        np.testing.assert_array_equal(
            loop(x, trips), [*pair, a**trips * b, trips**trips * np.arange(3)]
        )


@pytest.mark.parametrize("is_constant", [False, True])
def test_symbols_are_scalars_in_a_body(mode, is_constant):
    @tk.gen.kernel(1, constants={K: 4, N: 70000} if is_constant else {})
    def scalars(
        four: K,
        large: N,
        equal: OutputBuffer[2, tkl.bool],
        halves: OutputBuffer[3, tkl.f32],
        small: OutputBuffer[tkl.f16],
    ):
        equal[0], equal[1] = K == 4, K == 5
        halves[:] = tkl.arange(3) * 0.5
        small[()] = tkl.constant((), tkl.f16, 7) / N

    equal, halves, small = scalars(4, 70000)
    assert equal.tolist() == [True, False]
    assert halves.tolist() == [0, 0.5, 1]
    assert small == np.float16(1e-4)


def test_a_dim_with_nested_remainders(mode):
    @tk.gen.kernel(1)
    def fill(n: N, out: OutputBuffer[(2 * (N % 3)) % 5, tkl.index]):
        out[:] = out.shape[0]

    assert fill(2).tolist() == [4, 4, 4, 4]


def test_an_inexact_dim_is_named(mode):
    @tk.gen.kernel(1)
    def halve(x: InputBuffer[M, tkl.f32], out: OutputBuffer[M / 2, tkl.f32]):
        out[:] = tkl.load(x, 0, out.shape) + out.shape[0]

    assert halve(np.float32([1, 2, 3, 4])).tolist() == [3, 4]
    with pytest.raises(ValueError, match=r"dim 0 of `out` is `M/2`.*M = 5"):
        halve(np.zeros(5, np.float32))
