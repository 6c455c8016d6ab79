"""A number that a kernel reads from outside causes a new trace when it changes, and only then."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl

SCALE = 1001


class Settings:
    offset = 1001


def scaled():
    return SCALE


def kernel_storing(read):
    @tk.gen.thread(1)
    def store(out: tkl.OutputBuffer[tkl.index]):
        out[()] = read()

    return store


def emitted(kernel):
    with tk.gen.TestLaunchContext(run=False) as context:
        kernel(np.zeros((), np.int64))
    return context.launches[0].mlir


def test_a_changed_global_in_a_helper_gives_the_new_value(monkeypatch):
    kernel, out = kernel_storing(scaled), np.zeros((), np.int64)
    kernel(out)
    assert out == 1001
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2002)
    kernel(out)
    assert out == 2002


@pytest.mark.parametrize("place", ["cell", "attribute", "class", "dict", "list", "array"])
def test_a_changed_number_is_seen_wherever_it_is_kept(monkeypatch, place):
    number, config, settings = 1001, SimpleNamespace(inner=SimpleNamespace(size=1001)), Settings()
    table, rows, array = {"size": 1001}, ([0, 1001],), np.array([1001])
    read = {
        "cell": lambda: number,
        "attribute": lambda: config.inner.size,
        "class": lambda: settings.offset,
        "dict": lambda: table.get("size"),
        "list": lambda: sum(rows[0]),
        "array": lambda: array[0],
    }
    kernel = kernel_storing(read[place])
    assert "constant 1001 " in emitted(kernel)
    number = config.inner.size = table["size"] = rows[0][1] = array[0] = 2002
    monkeypatch.setattr(Settings, "offset", 2002)
    assert "constant 2002 " in emitted(kernel)


def test_what_a_trace_changes_itself_causes_no_new_trace():
    counts, log, state = {"traces": 0}, [], SimpleNamespace(traces=0)

    @tk.gen.thread(1)
    def counting(flag: tkl.Const):
        counts["traces"] += 1
        state.traces = state.traces + 1
        log.append(1)

    with tk.gen.TestLaunchContext(run=False):
        for flag in [True, False, True, False]:
            counting(flag)
    assert counts["traces"] == state.traces == len(log) == 2
