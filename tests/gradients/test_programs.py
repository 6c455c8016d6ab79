"""Gradients through loops, branches and memory, and what is refused."""

import numpy as np
import pytest
import torch

import shark_tk as tk
import shark_tk.lang as tkl
from tests.gradients.checking import (
    M,
    Matrix,
    N,
    T,
    Vector,
    arrays,
    backward_ir,
    check_against,
    gradcheck,
    normal,
)

Rows, Scratch = tkl.OutputBuffer[M, N, T], tkl.TemporaryBuffer[M, N, T]


@tk.gen.kernel(M)
def run(x: Matrix, v: Vector, body: tkl.Const, y: Rows, t: Scratch):
    y[tkl.program_id(0), :] = 0
    body(x, v, y, t, tkl.program_id(0))


def running_sum(x, v, y, t, i):
    total = 0.0
    for j in range(N):
        if x[i, j] > 1:
            continue
        total += x[i, j] * v[j]
    y[i, :] = total * total


def recurrence(x, v, y, t, i):
    h = x[i, 0]
    for j in range(N - 1, i - 1, -2):
        h = tkl.tanh(h * v[j] + x[i, j])
        y[i, j] = h


def nested_loops(x, v, y, t, i):
    a, b, row = x[i, 0], v[0], x[i, :] * v[:]
    for j in range(N):
        for k in range(j):
            a, b = tkl.sin(b * row[k]), a + tkl.sum(row * row) / 9
    y[i, :] = a * b


def until_large(x, v, y, t, i):
    z = x[i, :] ** 2 + 0.5
    while tkl.sum(z) < 40:
        z = z * (1.2 + v[:] ** 2)
        if z[0] > 30:
            break
    y[i, :] = z


def branches(x, v, y, t, i):
    if x[i, 0] > 0:
        row = x[i, :] * v[:]
    elif i == 1:
        return
    else:
        row = tkl.exp(v[:])
    y[i, :] = row * row


def overwrites(x, v, y, t, i):
    y[i, :] = x[i, :] * x[i, :]
    y[i, 1:] = v[1:] * x[i, 0]
    tkl.store(y, (i, 0), v[:] * v[:], where=x[i, :] > 0)


def reads_back(x, v, y, t, i):
    t[i, :] = x[i, :]
    for _ in tkl.range(3):
        t[i, :] = tkl.sin(t[i, :]) * v[:]
        y[i, :] = y[i, :] * 0.5 + t[i, ::-1] ** 2


def scatters_twice(x, v, y, t, i):
    y[i, tkl.arange(N) // 2] = x[i, :] * v[:]


def adds_atomically(x, v, y, t, i):
    tkl.atomic_add(t, (i, tkl.arange(N) % 2), x[i, :] * v[:])
    tkl.atomic_add(y, tkl.s_[i, :], t[i, :] ** 2)


def padded(x, v, y, t, i):
    y[i, :] = tkl.load(x, (i - 1, 2), (N,), pad=v[i], where=v[:] < 1) ** 2 + tkl.gather(
        v, i * 3, v[0]
    )


def loaded_extent(x, v, y, t, i):
    count = tkl.argmax(x[i, :]) + 1
    y[i, 0:count] = tkl.cumsum(x[i, 0:count] * v[0:count]) ** 2


def windows_of_one(x, v, y, t, i):
    total = 0.0
    for j in range(N):
        for k in range(j, j + 1):
            total += x[i, k] * v[k - j]
            y[i, k - j] = x[i, k] * x[i, k]
    y[i, 1] = total


def many_tapes(x, v, y, t, i):
    for j in range(12):
        y[i, j % 3] = tkl.sin(y[i, (j + 1) % 3] + x[i, j % 5]) * v[j % 4]


BODIES = running_sum, recurrence, nested_loops, until_large, branches, overwrites, reads_back
BODIES += scatters_twice, adds_atomically, padded, loaded_extent, windows_of_one, many_tapes


@pytest.mark.parametrize("body", BODIES)
def test_against_finite_differences(body):
    gradcheck(lambda x, v: run(x, v, body), *normal((3, 5), 5), twice=body is not many_tapes)


@pytest.mark.thorough
@pytest.mark.parametrize("body", [nested_loops, until_large, reads_back, scatters_twice])
@pytest.mark.parametrize("mode", ["compiled", "gpu"], indirect=True)
def test_compiled(body, mode):
    x, v, grad = arrays((9, 7), 7, (9, 7))
    with tk.gen.DebugLaunchContext():
        expected = tk.vjp(run)(x, v, body, grad)
    for got, want in zip(tk.vjp(run)(x, v, body, grad), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * abs(want).max())


def test_programs_that_add_to_one_output():
    @tk.gen.kernel(M)
    def binned(x: Matrix, bins: tkl.InputBuffer[N, tkl.i64], y: tkl.OutputBuffer[3, T]):
        tkl.atomic_add(y, bins[:], x[tkl.program_id(0), :] ** 2)

    gradcheck(binned, *normal((3, 4)), torch.tensor([2, 0, 7, 2]), twice=True)


def test_a_value_that_every_program_stores_counts_once():
    @tk.gen.kernel(M)
    def kernel(x: Matrix, total: tkl.OutputBuffer[T]):
        total[()] = tkl.sum(x[0, :])

    check_against(kernel, lambda x: x[0].sum(), normal((3, 4)))


def test_only_a_loop_that_does_more_than_accumulate_has_a_tape():
    x, v = arrays((3, 5), 5)
    assert "tape" not in backward_ir(run, x, v, running_sum, x)[0].partition("\n")[0]
    assert "tape" in backward_ir(run, x, v, recurrence, x)[0].partition("\n")[0]


def test_a_row_that_is_read_back_compiles_once_for_all_lengths():
    x, v = arrays((3, 5), 5)
    for body in reads_back, nested_loops, overwrites:
        assert not backward_ir(run, x, v, body, x)[1][0].constants


def test_a_long_loop_that_an_integer_argument_bounds():
    @tk.gen.kernel(N)
    def decay(x: Vector, steps: tkl.i32, y: tkl.OutputBuffer[N, T]):
        z = x[tkl.program_id(0)]
        for _ in range(steps):
            z -= z * z * z / 1024
        y[tkl.program_id(0)] = z

    def reference(z, steps):
        for _ in range(steps):
            z = z - z**3 / 1024
        return z

    for steps in 0, 1500, 3:
        check_against(decay, reference, [*normal(70), steps], 1e-12)


def through_bits(x, v, y, t, i):
    bits = tkl.bitcast(x[i, :], tkl.i32)  # here
    y[i, :] = tkl.bitcast(bits & ~1, tkl.f32)


def looked_up(x, v, y, t, i):
    bits = tkl.bitcast(x[i, :], tkl.i32)  # here
    y[i, :] = tkl.arange(4)[bits & 3] * 0.5


def atomic_extreme(x, v, y, t, i):
    tkl.atomic_max(y, tkl.s_[i, :], x[i, :])  # here


def old_values(x, v, y, t, i):
    old = tkl.atomic_add(t, tkl.s_[0, :], x[i, :])  # here
    y[i, :] = old


def ticket(x, v, y, t, i):
    slot = tkl.atomic_add(t, (0, 0), 1)  # here
    y[i, :] = x[tkl.to_dtype(slot, tkl.index), :]


@pytest.mark.parametrize("body", [through_bits, looked_up, atomic_extreme, old_values, ticket])
def test_a_refusal_names_its_line_when_the_gradient_is_asked_for(body):
    x, v = normal((3, 5), 5, dtype=torch.float32)
    with tk.gen.DebugLaunchContext():
        y = run(x, v, body)
        with pytest.raises(tk.Error, match=r"register_backward.*\n.*test_programs.*\n.*# here"):
            y.sum().backward()
        (unused,) = torch.autograd.grad(run(x.detach(), v, body).sum(), v)
    assert not unused.any()


def test_loops_that_data_bounds_have_no_second_derivative_if_they_are_nested():
    def body(x, v, y, t, i):
        z = x[i, 0] ** 2 + 2
        while z < 20:
            limit = 2 * z
            while z < limit:
                z = z * z
        y[i, :] = z

    with pytest.raises(tk.Error, match="only a first derivative"):
        gradcheck(lambda x, v: run(x, v, body), *normal((3, 5), 5), twice=True)
