"""`tk.benchmark`, against a clock that only the timed function moves."""

import itertools
import math
import types

import pytest

import shark_tk as tk
from shark_tk.runtime import timing


@pytest.fixture
def taking(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)

    def make(durations):
        def function():
            clock.now += next(durations)

        return function, clock

    return make


@pytest.mark.parametrize("usual", [1e-5, 1e-3, 5.0])
def test_the_first_call_and_outliers_do_not_count(taking, usual):
    steady = itertools.cycle([usual] * 199 + [usual * 100])
    function, clock = taking(itertools.chain([100.0], steady))
    assert tk.benchmark(function, seconds=0.5) == pytest.approx(usual)
    assert 100.5 < clock.now <= 100 + max(0.9, 4 * usual)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf, "1"])
def test_a_wrong_duration(seconds):
    with pytest.raises(tk.Error, match="`seconds` must be"):
        tk.benchmark(lambda: None, seconds=seconds)


def test_a_result_in_place_of_a_function():
    with pytest.raises(TypeError, match="takes a function to call"):
        tk.benchmark(None)
