"""Ctrl-C at each place in a trace. Later launches work, and no setting stays changed."""

import contextvars
import sys
import types
import warnings

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.errors import is_internal
from shark_tk.lang.control_flow import syntax
from shark_tk.lang.instrumentation import instrument
from tests.launching import N
from tests.runtime.test_interrupts import on_another_thread

# An interrupt can strike in a generator that is being closed, and Python then only reports it.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

X = np.float32([1, -2, 3])
# These set and reset the state that outlives a trace.
STATEFUL = "/definition.py", "/tracer.py", "/indexing.py", "/builder.py", "/warnings.py"
settings, cache, log = types.SimpleNamespace(scale=2), {}, []


def weight(key):
    if key not in cache:
        cache[key] = key + 1
    return cache[key]


@tk.gen.kernel(1)
def plain(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[1, tkl.f32]):
    y[0] = (x[0] + x[2]) * settings.scale


@tk.gen.kernel(1)
def stateful(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[1, tkl.f32]):
    """The cache makes the tracer run it again on the side, and undo what those runs change."""
    totals = [0.0]
    for i in range(N):
        log.append("trip")
        if x[i] > 0:
            totals[0] += x[i] * weight(0)
    y[0] = totals[0] * settings.scale


def outdate(is_first):
    """The next launch must trace. A first one also reads and rewrites the kernel's source."""
    settings.scale = 5 - settings.scale
    cache.clear()
    log.clear()
    if is_first:
        instrument._rewritten.clear()


def profiled(action, hook):
    """Calls the hook wherever Python would run a signal's handler, with the place."""

    def profile(frame, event, _):
        if event in ("call", "c_return"):
            hook((frame.f_code, frame.f_lasti, event))

    try:
        sys.setprofile(profile)
        action()
    finally:
        sys.setprofile(None)


def check_each_place(kernel, is_wanted, *, is_first=False, step=1):
    def launch():
        return kernel(X).tolist() == [4 * settings.scale]

    def state():
        return dict(contextvars.copy_context()), list(warnings.filters)

    for _ in range(2):
        outdate(is_first)
        assert launch()
    places, stops = {}, 0
    outdate(is_first)
    profiled(launch, places.setdefault)
    for place in [x for x in places if is_wanted(x[0])][::step]:

        def interrupt(reached, place=place):
            if reached == place:
                raise KeyboardInterrupt

        outdate(is_first)
        before = state()
        try:
            profiled(launch, interrupt)
        except KeyboardInterrupt:  # the traceback stays alive meanwhile, as it does at a prompt
            stops += 1
            assert state() == before, place
            assert launch(), place
    assert stops > 20
    assert on_another_thread(launch)


def test_where_state_is_set():
    def is_wanted(code):
        is_stateful = code.co_filename.replace("\\", "/").endswith(STATEFUL)
        return is_stateful or code is syntax._compile_quietly.__code__

    check_each_place(plain, is_wanted, is_first=True)


def is_ours(code):
    return is_internal(code.co_filename) or code.co_filename.endswith(("contextlib.py", __file__))


@pytest.mark.thorough
def test_throughout_a_trace():
    """Every place would take minutes. A function has several, so a seventh of them meet many."""
    check_each_place(stateful, is_ours, step=7)


@pytest.mark.thorough
def test_everywhere_in_the_rewriting_of_a_function():
    check_each_place(plain, lambda code: "flow" in code.co_filename, is_first=True)


@pytest.mark.thorough
def test_everywhere_in_the_debugger():
    def is_wanted(code):
        return "debugger" in code.co_filename or code.co_filename.endswith(STATEFUL)

    with tk.gen.DebugLaunchContext():
        check_each_place(stateful, is_wanted, step=2)
