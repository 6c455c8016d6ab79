"""Runaway and oversized kernels are refused by name, and large ones cost what their size says."""

import itertools
import runpy
import sys
import tracemalloc

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import limits

N = tkl.sym.N


def launch(body):
    @tk.gen.kernel(1)
    def kernel(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
        y[:] = body(x[:], tkl.program_id(0))

    return kernel(np.ones(2, np.float32))


def unrolls_too_far(row, i):
    for _ in range(10**12):
        row = row + 1


def never_ends(row, i):
    while True:
        pass


def breaks_out_of_an_endless_iterator(row, i):
    for j in itertools.count():
        if i == j:
            break


def grows_an_expression(row, i):
    return sum(N for _ in itertools.count())


def recurses(row, i):
    return recurses(row, i - 1) if i > 0 else row


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "TRACED_OPERATIONS", 2000)
    monkeypatch.setattr(limits, "UNROLLED_ITERATIONS", 3000)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (unrolls_too_far, "2,000 traced operations.*tkl.range"),
        (never_ends, "3,000 unrolled iterations"),
        (breaks_out_of_an_endless_iterator, "2,000 traced operations"),
        (grows_an_expression, "2,000 traced operations"),
        (recurses, "recursion limit"),
    ],
)
def test_a_runaway_trace_is_refused(low_limits, body, message):
    with pytest.raises(tk.LimitError, match=message) as caught:
        launch(body)
    assert __file__ in str(caught.value)


def test_the_debugger_limits_unrolling_but_not_real_loops(low_limits):
    def many_trips(row, i):
        for _ in tkl.range(40):
            for _ in range(100):
                pass
            row += 1
        return row

    with tk.gen.DebugLaunchContext():
        assert launch(many_trips).tolist() == [41, 41]
        with pytest.raises(tk.LimitError, match="unrolled iterations"):
            launch(never_ends)


def test_a_huge_held_tile_is_refused_without_allocating_it(mode):
    def huge(row, i):
        tile = tkl.constant((100_000, 100_000), tkl.f32, 0)  # the debugger stops here
        for j in range(N):
            tile = tile.T + row[j]
        return tkl.sum(tile)

    tracemalloc.start()
    try:
        with pytest.raises(tk.LimitError, match=r"100000, 100000") as caught:
            launch(huge)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert __file__ in str(caught.value)
    assert peak < 100 << 20


def load_function(path, lines):
    path.write_text("\n    ".join(["def body(row, i):", *lines, "return row"]))
    return runpy.run_path(str(path))["body"]


def calls_made_by(body):
    """Counts the Python calls that tracing makes: unlike time, it is the same on every run."""
    counter = itertools.count()

    def count(*event):
        next(counter)

    def counted(row, i):
        sys.setprofile(count)
        try:
            body(row, i)
        finally:
            sys.setprofile(None)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        launch(counted)
    return next(counter)


@pytest.mark.parametrize(
    "statement",
    [
        "row = row * {0} + row[i + {0}]",
        "if i > {0}: row = row + 1",
        "for j in range(i + {0}): row = row + j",
    ],
)
def test_tracing_is_linear_in_the_size_of_a_kernel(tmp_path, statement):
    small, large = (
        calls_made_by(load_function(tmp_path / f"{size}.py", map(statement.format, range(size))))
        for size in (8, 64)
    )
    assert large < 9 * small


def test_loops_that_break_are_traced_once_however_deeply_they_nest(tmp_path, capsys):
    lines = []
    for depth in range(8):
        lines += [" " * depth + f"for j{depth} in range(i + 2):"]
        lines += [" " * (depth + 1) + f"if j{depth}: break"]
    body = load_function(tmp_path / "nest.py", [*lines, " " * 8 + "row += 1; print('traced')"])
    with tk.gen.TestLaunchContext(run=False):
        launch(body)
    assert capsys.readouterr().out == "traced\n"


def test_long_expressions_and_chains_of_branches(tmp_path):
    lines = ["row = " + " + ".join(["row"] * 300), "if i == 99: row += 1"]
    lines += [f"elif i == {n}: row += {n + 2}" for n in reversed(range(60))]
    lines += [f"if i == {n}: return row * 0" for n in range(1, 40)]
    with tk.gen.DebugLaunchContext():
        assert launch(load_function(tmp_path / "long.py", lines)).tolist() == [302, 302]


def test_runaway_recursion_is_on_the_users_line_wherever_the_stack_runs_out():
    def descend(x):
        return descend(x + 1)

    @tk.gen.kernel(1)
    def endless(y: tkl.OutputBuffer[1, tkl.index]):
        y[0] = descend(tkl.program_id(0))

    def launch_below(frames):
        return launch_below(frames - 1) if frames else endless()

    for frames in range(6):
        with pytest.raises(tk.LimitError, match=r"return descend\(x \+ 1\)"):
            launch_below(frames)
