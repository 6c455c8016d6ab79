"""Compiles an autotuned kernel's candidates, and times them on scratch copies."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from time import perf_counter
from typing import Any

import numpy as np

from shark_tk.errors import LimitError
from shark_tk.gen.runners import Argument, CompiledRunner, Runner
from shark_tk.ir.dtypes import Array
from shark_tk.runtime.arrays import NUMPY
from shark_tk.runtime.streams import placement
from shark_tk.runtime.threads import available_cpus
from shark_tk.runtime.timing import median

_COMPILING_SHARE = 0.75  # of the budget
_ROUNDS = 5
_TURN_SECONDS = 0.03  # in one turn, a dispatch learns whether to use the worker threads
_HOPELESS = 2.0  # a candidate that takes this many times the best is not timed again
_ROUNDS_BEFORE_DROPPING = 2


class Search:
    """One search, on one launch's arguments. The budget starts when it is made."""

    def __init__(
        self, name: str, arrays: Sequence[Argument], scalars: Sequence[Any], budget: float
    ) -> None:
        start = perf_counter()
        self._name, self._scalars = name, scalars
        self._compiling_ends, self._ends = start + budget * _COMPILING_SHARE, start + budget
        if stream := placement.get().stream:
            stream._timeline().wait()  # it may be writing the arguments, and would skew the times
        views = [library.view(array) for array, library in arrays]
        self._originals = [np.require(x, x.dtype.newbyteorder("="), ["C", "A"]) for x in views]

    def rank(self, candidates: Iterator[tuple[int, Runner]], count: int) -> list[int]:
        """The numbers of those that were timed, fastest first. `count` is for the progress bar."""
        workers = available_cpus()
        # Threads are enough, because IREE compiles in a child process.
        with (
            self._progress("compiling", count) as step,
            futures.ThreadPoolExecutor(workers) as pool,
        ):
            runners = self._compile(candidates, pool, workers, step)
        if len(runners) < 2:
            return list(runners)
        with self._progress("timing", _ROUNDS * len(runners)) as step:
            times = self._time(runners, step)
        return sorted(times, key=times.__getitem__)

    def _compile(
        self,
        candidates: Iterator[tuple[int, Runner]],
        executor: futures.Executor,
        workers: int,
        step: Callable[[], object],
    ) -> dict[int, CompiledRunner]:
        """No work is queued, so that the budget or an interrupt has nothing to cancel."""
        running: dict[futures.Future[None], tuple[int, Runner]] = {}
        loaded: dict[int, CompiledRunner] = {}
        while True:
            if perf_counter() < self._compiling_ends or not (loaded or running):
                for number, runner in itertools.islice(candidates, workers - len(running)):
                    runner.resolved.checked(self._scalars)
                    running[executor.submit(runner.load)] = number, runner
            if not running:
                return dict(sorted(loaded.items()))
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                number, runner = running.pop(future)
                assert isinstance(runner, CompiledRunner)
                with contextlib.suppress(LimitError):
                    future.result()
                    loaded[number] = runner
                step()

    def _time(
        self, runners: dict[int, CompiledRunner], step: Callable[[], object]
    ) -> dict[int, float]:
        """Candidates take turns, so that a busy moment does not decide the winner."""
        times: dict[int, float] = {}
        for turn, (number, runner) in itertools.product(range(_ROUNDS), runners.items()):
            if perf_counter() > self._ends:
                break
            if turn < _ROUNDS_BEFORE_DROPPING or times[number] < _HOPELESS * min(times.values()):
                times[number] = min(times.get(number, math.inf), self._trial(runner))
            step()
        return times

    def _trial(self, runner: CompiledRunner) -> float:
        """The median of some runs, each of which starts from the caller's values."""
        resolved = runner.resolved
        starts: list[Array] = list(self._originals)
        for position, buffer in resolved.provided:
            starts.insert(
                position,
                resolved.allocate(buffer, functools.partial(NUMPY.allocate_like, None), True),
            )
        timed = runner.timer(starts, resolved.checked(self._scalars))
        samples: list[float] = []
        ends = perf_counter() + _TURN_SECONDS
        while not samples or perf_counter() < ends:
            samples.append(timed())
        return median(samples)

    @contextlib.contextmanager
    def _progress(self, stage: str, total: int) -> Iterator[Callable[[], object]]:
        if sys.stderr is None or not sys.stderr.isatty():
            yield lambda: None
            return
        from tqdm import tqdm

        with tqdm(total=total, desc=f"autotuning {self._name}: {stage}", leave=False) as bar:
            yield bar.update
