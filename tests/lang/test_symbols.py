"""Expressions, relations, the IndexingContext, grids and buffer types, outside any kernel."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import sympy

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import Grid, IndexingContext, InputBuffer, KernelBuffer

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K


def value_of(expr, **values):
    context = IndexingContext()
    for name, value in values.items():
        context.bind_constant(getattr(tkl.sym, name), value)
    return context.get_static_value(expr)


def test_equality_and_hashing_are_structural():
    assert tkl.sym.M == M
    assert 2 * (M + 1) == M + 2 + M
    assert M != N
    assert M != 4
    assert M != "M"
    assert M - M + 4 == 4
    assert {M + N: "sum"}[N + M] == "sum"
    assert pickle.loads(pickle.dumps(M // 2)) == copy.deepcopy(M // 2) == M // 2


def test_sympy_unwraps_a_non_negative_integer_symbol():
    symbol = sympy.sympify(M)
    assert (symbol.name, symbol.is_integer, symbol.is_nonnegative) == ("M", True, True)
    assert sympy.sympify(2 * M + 1) == 2 * symbol + 1


def test_printing():
    shown = map(str, [M // 2, 3 * (M % N), tkl.cdiv(M, 4), M / 2, (M + 1) // N, np.int64(2) * M])
    assert list(shown) == ["M // 2", "3*(M % N)", "cdiv(M, 4)", "M/2", "(M + 1) // N", "2*M"]
    assert f"{M + 1 <= N}" == "M + 1 <= N"


def random_source(generator, depth):
    if not depth:
        return generator.choice(["M", "N", "M", "N", "1", "2", "-3", "4"])
    a, b = (random_source(generator, generator.randrange(depth)) for _ in range(2))
    divisor = generator.choice(["1", "2", "3", "-2", "(N + 1)"])
    forms = [f"({a} {sign} {b})" for sign in "+-*"] + [f"minimum({a}, {b})", f"maximum({a}, {b})"]
    forms += [f"({a} // {divisor})", f"({a} % {divisor})", f"cdiv({a}, {divisor})"]
    return generator.choice([*forms, f"maximum(0, {a} - {a} // {divisor})"])


def test_simplification_never_changes_a_value():
    generator = random.Random(0)
    traced = {"M": M, "N": N, "cdiv": tkl.cdiv, "minimum": tkl.minimum, "maximum": tkl.maximum}
    plain = {"cdiv": lambda a, b: -(-a // b), "minimum": min, "maximum": max}
    for source in ["(2 * (N % 3)) % 5", *(random_source(generator, 4) for _ in range(300))]:
        expr = eval(source, traced)
        for m, n in itertools.product([0, 1, 7], [0, 2, 5]):
            assert value_of(expr, M=m, N=n) == eval(source, plain, {"M": m, "N": n}), source


def test_the_truth_of_a_relation_is_structural():
    assert M + 1 > M
    assert not M < N
    assert not M >= N
    assert not M % 2 == 0  # noqa: SIM201


@pytest.mark.parametrize("make", [lambda: M * 0.5, lambda: 2**M, lambda: int(M), lambda: range(M)])
def test_an_expression_is_no_number_outside_a_kernel(make):
    with pytest.raises(TypeError) as caught:
        make()
    assert isinstance(caught.value, tk.Error)


def test_a_chained_requirement_is_refused_rather_than_halved():
    @tk.gen.thread(1, requires=[1 <= N <= 8])
    def kernel(n: N):
        pass

    with pytest.raises(ValueError, match="each comparison on its own"):
        kernel(9)


def solved(buffer_type, dims, constants=()):
    context = IndexingContext()
    for symbol, value in constants:
        context.bind_constant(symbol, value)
    context.bind_shaped("x", buffer_type, dims)
    context.finalize()
    return context


def test_dims_are_solved_and_inferred():
    buffer_type = InputBuffer[M * N + K, 2 * N, M + 1, K * N]
    context = solved(buffer_type, (15, 8, 4, None))
    assert [context.get_static_value(symbol) for symbol in (M, N, K)] == [3, 4, 3]
    assert context.eval_static_dim("x", buffer_type, 3) == 12
    assert context.simplify_expr(M * tkl.sym.OTHER) == 3 * tkl.sym.OTHER
    assert context.get_static_value(tkl.sym.OTHER) is None


def test_dynamic_dims_stay_expressions():
    buffer_type = KernelBuffer[M + N, M, 4 * N, K]
    with IndexingContext() as context:
        context.bind_shaped(
            0, buffer_type, (context.next_dyn_dim(), context.next_dyn_dim(), None, 7)
        )
        context.finalize()
    total, first = context.dyn_dims
    dims = [context.eval_dim(0, buffer_type, position) for position in range(4)]
    assert dims == [total, first, 4 * (total - first), 7]
    assert context.eval_static_dim(0, buffer_type, 0) is None


@pytest.mark.parametrize(
    ("buffer_type", "dims", "constants", "message"),
    [
        (InputBuffer[M, M], (2, 3), [], "dim 1 of `x` is 3.*M = 2 from dim 0 of `x`"),
        (InputBuffer[M], (2,), [(M, 4)], "dim 0 of `x` is 2.*M = 4 from a constant"),
        (InputBuffer[4], (2,), [], "dim 0 of `x` is 2, but is declared as `4`"),
        (InputBuffer[2 * M], (7,), [], "would make M = 7/2"),
        (InputBuffer[M + 3], (1,), [], "would make M = -2"),
        (InputBuffer[M * N], (6,), [], "does not determine M or N"),
        (InputBuffer[M, M / 2], (5, None), [], "dim 1 of `x` is `M/2`, which is 5/2.*M = 5"),
        (InputBuffer[M, 4 // M], (0, None), [], "divides by zero"),
        (InputBuffer[M], (1, 2), [], r"rank 1, but has shape \(1, 2\)"),
        (InputBuffer[M], (1,), [(M, 1), (M, 2)], "M is 2 from a constant, but M = 1"),
        (InputBuffer[M], (1,), [(N, -1)], "non-negative"),
    ],
)
def test_conflicts_name_the_dims_and_values(buffer_type, dims, constants, message):
    with pytest.raises(ValueError, match=message) as caught:
        solved(buffer_type, dims, constants)
    assert isinstance(caught.value, tk.Error)


def test_contexts_nest():
    with IndexingContext() as outer:
        with IndexingContext() as inner:
            assert IndexingContext.current() is inner
        assert IndexingContext.current() is outer
    with pytest.raises(tk.Error, match="no IndexingContext is current"):
        IndexingContext.current()


def test_a_grid_reads_the_current_context():
    grid_type = Grid[tkl.cdiv(M, 4), N * K, 2]
    assert (grid_type.rank, grid_type.symbolic_shape) == (3, (tkl.cdiv(M, 4), N * K, 2))
    with IndexingContext() as context:
        context.bind_constant(M, 9)
        grid = grid_type()
    assert isinstance(grid, Grid)
    assert list(grid.dims) == list(grid) == [3, K * N, 2]
    assert (len(grid), type(grid[0]), list(grid.workload)) == (3, int, [K, N])


def test_types_print_as_they_are_written():
    assert repr(Grid[M, N]) == "Grid[M, N]"
    assert repr(InputBuffer[M, K, tkl.f32]) == "InputBuffer[M, K].of(f32)"
    assert repr(KernelBuffer[2 * M].of(tkl.DTypeVar("T"))) == "KernelBuffer[2*M].of(T)"
    assert InputBuffer[M, K].of(tkl.i8) is InputBuffer[M, K, tkl.i8]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid[M, N, K, 1], "1 to 3 axes"),
        (lambda: Grid[1.5], "must be an int or an expression"),
        (lambda: InputBuffer[-1, tkl.f32], "cannot be negative"),
        (lambda: InputBuffer[M, np.complex64], "not a dtype"),
        (lambda: InputBuffer["M", tkl.f32], "tkl.sym"),
        (lambda: InputBuffer[M, tkl.i4], "tiles only"),
        (lambda: M / 0, "divides by zero"),
    ],
)
def test_bad_types_are_refused(make, message):
    with pytest.raises(tk.Error, match=message):
        make()
