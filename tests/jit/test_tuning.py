"""`tk.autotune`. Trials really run, but their times are dictated, so no test depends on speed."""

import io
import sys
import threading

import numpy as np
import pytest
import torch

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.jit import search
from shark_tk.jit.runners.cpu import NativeRunner
from shark_tk.native.launches import NativeDispatch
from shark_tk.runtime import cache
from shark_tk.runtime.devices import threads
from tests.launching import B, K, N, T, ramp

SECONDS = {2: 3.0, 4: 1.0, 8: 1.5}
HUGE = 1 << 25  # a tile that exceeds the limit on scratch


@pytest.fixture(autouse=True)
def no_stored_rankings(monkeypatch, tmp_path):
    """Each test has a folder for its rankings, and all share the compiled kernels."""
    for name in "read", "write", "drop":

        def routed(key, *args, real=getattr(cache, name)):  # noqa: B008
            with monkeypatch.context() as patch:
                if key.startswith("ranking"):
                    patch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path))
                return real(key, *args)

        monkeypatch.setattr(cache, name, routed)


@pytest.fixture
def timed(monkeypatch):
    """The block size of each trial, which is reported to take SECONDS."""
    sizes, trial = [], search.Search._measure

    def dictated(self, runner):
        trial(self, runner)
        sizes.append(runner.spec.values[B._sympy_()])
        return SECONDS[sizes[-1]]

    monkeypatch.setattr(search.Search, "_measure", dictated)
    monkeypatch.setattr(search, "_TURN_SECONDS", 0.001)
    return sizes


def tuned_sum(configs=None, requires=(), decorator=tk.gen.thread, **options):
    @tk.autotune(configs or {B: [2, 4, 8]}, **options)
    @decorator(tkl.cdiv(N, B), constants={B: 1}, requires=requires)
    def total(
        x: tkl.InputBuffer[N, T],
        sums: tkl.KernelBuffer[1, T],
        block: tkl.OutputBuffer[1, tkl.i32],
        times: tkl.i32 = 1,
    ):
        tile = tkl.constant((B,), T, 0)
        for _ in range(times):
            tile = tile + tkl.load(x, (tkl.program_id(0) * B,), (B,))
        tkl.atomic_add(sums, 0, tkl.sum(tile))
        tkl.atomic_max(block, 0, B)

    return total


def block_used(kernel, size=8, dtype=np.float32):
    sums, block = np.zeros(1, dtype), np.zeros(1, np.int32)
    kernel(np.ones(size, dtype), sums, block)
    assert sums == size
    return block[0]


def test_trials_leave_no_trace():
    for zeros in np.zeros, torch.zeros:
        kernel = tuned_sum(budget=100 + (zeros is np.zeros))
        x, sums = zeros(16, dtype=np.float32 if zeros is np.zeros else None) + 1, np.float32([0])
        kernel(x[::2], sums, block := torch.zeros(1, dtype=torch.int32))
        assert (sums, block._version) == (8, 1)
        assert kernel.best_config == {B: block.item()}


def test_each_trial_starts_from_the_callers_values(monkeypatch, timed):
    seen, run = [], NativeDispatch.run

    def noting(self, addresses, scalars):
        seen.append(np.ctypeslib.ctypes.c_float.from_address(addresses[1]).value)
        run(self, addresses, scalars)

    monkeypatch.setattr(NativeDispatch, "run", noting)
    tuned_sum()(ramp(8), sums := np.float32([5]), np.int32([0]))
    assert (set(seen), sums) == ({5}, 33)
    assert len(seen) > len(timed)


def test_the_fastest_wins_and_the_hopeless_drop_out(timed):
    kernel = tuned_sum([{B: 2}, {B: 8}, {B: 4}])
    assert kernel.best_config is None
    assert (block_used(kernel), kernel.best_config) == (4, {B: 4})
    assert timed.count(2) < timed.count(8) == timed.count(4)


def test_the_winner_is_stored_by_bucket_dtype_threads_and_configs(timed, monkeypatch):
    def is_tuned(kernel, size, dtype=np.float32):
        timed.clear()
        assert block_used(kernel, size, dtype) == 4
        return bool(timed)

    monkeypatch.setattr(threads, "_count", 1)
    kernel = tuned_sum(key=[N])
    assert [is_tuned(kernel, size) for size in (9, 9, 16, 17, 32)] == [1, 0, 0, 1, 0]
    assert not is_tuned(tuned_sum(key=[N]), 12)  # a new kernel object reads it from disk
    assert is_tuned(kernel, 12, np.int32)
    assert is_tuned(tuned_sum({B: [2, 4]}, key=[N]), 12)
    monkeypatch.setattr(threads, "_count", 2)
    assert is_tuned(kernel, 13)
    assert [is_tuned(tuned_sum(key=[]), size) for size in (1, 100)] == [1, 0]


@pytest.mark.parametrize("stored", [b"", b"[1, ", b"\xff", b"7", b"[]", b"[3]", b"[-1]", b'["a"]'])
def test_a_stored_ranking_that_makes_no_sense_is_replaced(timed, tmp_path, stored):
    block_used(tuned_sum())
    (entry,) = tmp_path.glob("ranking*")
    cache.write(entry.stem, stored)
    for is_timed in True, False:
        timed.clear()
        assert (block_used(tuned_sum()), bool(timed)) == (4, is_timed)


def test_with_no_disk_cache_it_still_tunes_once(timed, monkeypatch):
    monkeypatch.setattr(cache, "write", lambda key, payload: None)
    kernel = tuned_sum()
    assert block_used(kernel, 7) == 4
    timed.clear()
    assert (block_used(kernel, 8), timed) == (4, [])


def test_candidates_that_fail_requires_or_a_limit_are_skipped(timed):
    kernel = tuned_sum({B: [HUGE, 2, 4, 8]}, requires=[(N % B) * (HUGE - B) == 0])
    assert (block_used(kernel, 12), set(timed)) == (4, {2, 4})
    timed.clear()
    assert (block_used(kernel, 10), timed) == (2, [])  # the same bucket, but 4 does not fit
    with pytest.raises(tk.LimitError, match=r"no autotuning candidate fits.*scratch"):
        block_used(kernel, 11)


def test_a_wrong_argument_gets_its_usual_error(timed):
    x, sums, block = ramp(8), np.float32([0]), np.int32([0])
    with pytest.raises(ValueError, match=r"^dim 0 of `sums` is 2"):
        tuned_sum()(x, ramp(2), block)
    with pytest.raises(TypeError, match=r"^`block` is declared as"):
        tuned_sum()(x, sums, ramp(1))
    with pytest.raises(TypeError, match=r"^`times` is a scalar"):
        tuned_sum()(x, sums, block, 1.5)
    with pytest.raises(ValueError, match="the autotuning key needs K"):
        tuned_sum(key=[K])(x, sums, block)
    assert (sums, block, timed) == (0, 0, [])


def test_a_mistake_in_one_candidate_is_not_hidden():
    @tk.autotune({B: [4, 3]})
    @tk.gen.kernel(1)
    def pairs(y: tkl.OutputBuffer[2, 2, tkl.i64]):
        y[:, :] = tkl.reshape(tkl.arange(B), (2, 2))

    with pytest.raises(ValueError, match="reshape"):
        pairs()


def test_bind_and_contexts_override_the_candidates(timed):
    kernel = tuned_sum()
    assert block_used(kernel.bind({B: 8})) == 8
    with tk.gen.LaunchContext({B: 2}):
        assert block_used(kernel) == 2
    assert timed == []
    assert block_used(kernel.bind({K: 1})) == 4


def test_above_the_functional_form(timed):
    block = tuned_sum(decorator=tk.gen.kernel)(ramp(8), sums := np.float32([0]))
    assert (sums, block) == (28, 4)


def test_an_empty_launch_does_not_decide(timed):
    kernel = tuned_sum(key=[])
    assert (block_used(kernel, 0), timed) == (0, [])
    assert block_used(kernel) == 4


def test_the_debugger_and_test_contexts_take_the_first_that_fits(timed):
    kernel = tuned_sum({B: [8, 2, 4]}, requires=[N % B == 0])
    with tk.gen.DebugLaunchContext():
        assert block_used(kernel, 12) == 2
    with tk.gen.TestLaunchContext() as ctx:
        assert block_used(kernel, 12) == 2
    with tk.gen.TestLaunchContext(run=False) as dry:
        tuned_sum({B: [HUGE, 4]})(ramp(8), ramp(1), np.int32([0]))
    assert [launch.constants for launch in ctx.launches + dry.launches] == [{B: 2}, {B: 4}]
    assert timed == []


def test_a_spent_budget_takes_the_first_that_fits(timed, monkeypatch):
    monkeypatch.setattr(search, "available_cpus", lambda: 1)
    assert (block_used(tuned_sum({B: [HUGE, 8, 4]}, budget=0)), timed) == (8, [])


def test_candidates_compile_at_the_same_time(timed, monkeypatch):
    together, load = threading.Barrier(3, timeout=120), NativeRunner.load

    def meeting(self, *remote):
        if threading.current_thread() is not caller:
            met.append(together.wait())
        load(self, *remote)

    caller, met = threading.current_thread(), []
    monkeypatch.setattr(search, "available_cpus", lambda: 3)
    monkeypatch.setattr(NativeRunner, "load", meeting)
    assert (block_used(tuned_sum()), len(met)) == (4, 3)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(timed, monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", Stream())
    assert block_used(tuned_sum()) == 4
    shown = sys.stderr.getvalue()
    assert "autotuning total: timing" in shown if is_terminal else shown == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"configs": []}, "no candidate"),
        ({"configs": {B: []}}, "no candidate"),
        ({"configs": {B: 4}}, "candidates for B must be a list"),
        ({"configs": [{B: 1.5}]}, "must be an integer"),
        ({"configs": [4]}, "must be a dict"),
        ({"configs": block_used}, "`configs` must be a list"),
        ({"configs": [{}], "key": N}, "`key` must be a list"),
        ({"configs": [{}], "key": ["N"]}, "each item of `key`"),
        ({"configs": [{}], "budget": -1}, "`budget` must be"),
        ({"configs": [{}]}, "directly above"),
    ],
)
def test_wrong_uses_of_the_decorator(arguments, message):
    with pytest.raises(tk.Error, match=message):
        tk.autotune(**arguments)(block_used)
