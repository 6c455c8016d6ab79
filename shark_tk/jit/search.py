"""Compiles an autotuned kernel's candidates, and times them on scratch copies."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from time import perf_counter
from typing import Any

import numpy as np

from shark_tk.compiler.toolchain.concurrency import Cancellation
from shark_tk.compiler.toolchain.remote import RemoteCompiler
from shark_tk.errors import KernelWarning, LimitError, OutOfMemoryError
from shark_tk.ir.dtypes import Array
from shark_tk.jit.runners.base import CompiledRunner, Runner
from shark_tk.runtime.arrays.adapter import NUMPY, Argument
from shark_tk.runtime.devices.device import placement
from shark_tk.runtime.devices.threads import available_cpus
from shark_tk.runtime.timing import median

_COMPILING_SHARE = 0.75  # of the budget
_IN_FLIGHT = 64  # compiles on an executor, which does not say how many workers it has
_ROUNDS = 5
_TURN_SECONDS = 0.03  # in one turn, a dispatch learns whether to use the worker threads
_DROP_RATIO = 2.0  # a candidate that takes this many times the best is not timed again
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
        views = [adapter.view(array) for array, adapter in arrays]
        self._originals = [np.require(x, x.dtype.newbyteorder("="), ["C", "A"]) for x in views]

    def rank(
        self,
        candidates: Iterator[tuple[int, Runner]],
        count: int,
        executor: futures.Executor | None = None,
    ) -> list[int]:
        """The timed candidates' numbers, fastest first. `count` is for the progress bar."""
        remote = None
        if executor is not None:
            remote = RemoteCompiler(executor, self._compiling_ends, available_cpus())
        with self._progress("compiling", count) as step:
            runners = self._compile(candidates, remote, step)
        if remote and (trouble := remote.trouble()):
            message = f"while autotuning `{self._name}`, the executor {trouble}"
            warnings.warn(message, KernelWarning, stacklevel=1)
        if len(runners) < 2:
            return list(runners)
        with self._progress("timing", _ROUNDS * len(runners)) as step:
            times = self._time(runners, step)
        return sorted(times, key=times.__getitem__)

    def _compile(
        self,
        candidates: Iterator[tuple[int, Runner]],
        remote: RemoteCompiler | None,
        step: Callable[[], object],
    ) -> dict[int, CompiledRunner]:
        """Starts a compile only when a worker is free, so that no queue ever needs cancelling."""
        running: dict[futures.Future[None], tuple[int, CompiledRunner]] = {}
        loaded: dict[int, CompiledRunner] = {}
        # Threads are enough, because IREE compiles in a child process.
        workers, cancellation = _IN_FLIGHT if remote else available_cpus(), Cancellation()
        with futures.ThreadPoolExecutor(workers) as pool, contextlib.ExitStack() as stack:
            if remote:
                stack.callback(remote.close)  # before the pool waits for its threads
            stack.callback(cancellation.cancel)
            while True:
                is_in_time = perf_counter() < self._compiling_ends
                if is_in_time or not (loaded or running):
                    room = workers - len(running) if is_in_time else 1
                    for number, runner in itertools.islice(candidates, room):
                        assert isinstance(runner, CompiledRunner)
                        runner.spec.check_scalars(self._scalars)
                        work = functools.partial(runner.load, remote)
                        running[pool.submit(cancellation.run, work)] = number, runner
                if not running:
                    return dict(sorted(loaded.items()))
                for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    number, runner = running.pop(future)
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
            best = min(times.values(), default=0.0)
            if turn < _ROUNDS_BEFORE_DROPPING or times.get(number, math.inf) < _DROP_RATIO * best:
                with contextlib.suppress(OutOfMemoryError):  # no room for the scratch copies
                    times[number] = min(times.get(number, math.inf), self._measure(runner))
            step()
        return times

    def _measure(self, runner: CompiledRunner) -> float:
        """The median of some runs, each of which starts from the caller's values."""
        spec = runner.spec
        starts: list[Array] = list(self._originals)
        on_host = functools.partial(NUMPY.allocate_like, None)
        for buffer in spec.allocated:
            starts.insert(buffer.position, buffer.allocate(on_host, True))
        for buffer in spec.buffers:  # a dense launch takes its broadcast arrays expanded
            if starts[buffer.position].shape != buffer.shape:
                starts[buffer.position] = np.broadcast_to(
                    starts[buffer.position], buffer.shape
                ).copy()
        run, restore = runner.on_scratch(starts, spec.check_scalars(self._scalars))
        read_first = [n for n in spec.written if n not in spec.overwritten]
        samples: list[float] = []
        ends = perf_counter() + _TURN_SECONDS
        while not samples or perf_counter() < ends:
            for position in read_first:
                restore(position)
            start = perf_counter()
            run()
            samples.append(perf_counter() - start)
        return median(samples)

    @contextlib.contextmanager
    def _progress(self, stage: str, total: int) -> Iterator[Callable[[], object]]:
        if sys.stderr is None or not sys.stderr.isatty():
            yield lambda: None
            return
        from tqdm import tqdm

        with tqdm(total=total, desc=f"autotuning {self._name}: {stage}", leave=False) as bar:
            yield bar.update
