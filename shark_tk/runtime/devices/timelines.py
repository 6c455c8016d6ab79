"""The work queued on one stream: a semaphore, a counter, and what each launch must keep alive."""

from __future__ import annotations

import atexit
import collections
import contextlib
import math
import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shark_tk.errors import DeviceError, Error
from shark_tk.runtime import exiting, forking
from shark_tk.runtime.iree_runtime import IREE_ERRORS, reason

if TYPE_CHECKING:
    from shark_tk.runtime.devices.hal import Connection

# A launch beyond this many waits for the oldest, so that a long loop's memory stays bounded.
MAX_PENDING = 1024
_WAIT_SECONDS = 0.1  # IREE's wait ignores Ctrl-C, so it is done in pieces

# A timeline, and the value that it has once some launch is done.
Point: TypeAlias = tuple["Timeline", int]

# The timelines with work or a failure outstanding. Their arrays must outlive a dropped stream.
_busy: set[Timeline] = set()
_never_freed: list[object] = []


class Queueing(NamedTuple):
    """Where a launch joins a stream."""

    timeline: Timeline
    after: Iterable[Point]  # the queued launches that it must follow
    owners: object  # what keeps its arrays alive until it is done


class Timeline:
    """A timeline semaphore, whose value is the number of launches that have finished."""

    def __init__(self, device: object) -> None:
        self.device = device
        self.is_retired = False  # once its failure has been raised, or the process has forked
        self._semaphore: Any = None
        self._connection: Connection | None = None  # kept open for the semaphore
        self._submitted = self._done = 0
        # For each unfinished launch, its value and what it needs alive.
        self._pending: collections.deque[tuple[int, object]] = collections.deque()
        self._failure: str | None = None
        self._may_fail_early = False  # whether the semaphore can fail while a launch still runs
        self._submitting, self._completing = threading.RLock(), threading.RLock()
        forking.register(self)

    def submit(
        self,
        connection: Connection,
        call: tuple[Any, Any, Any, Any],
        after: Iterable[Point],
        keep_alive: object,
    ) -> Point:
        """Queues a launch. `call` is a VM context's `invoke` and its arguments, less the fences."""
        import iree.runtime as rt

        with self._submitting:
            self._advance(self._submitted - MAX_PENDING + 1)
            others = [(x, at) for x, at in after if x is not self and not x.has_reached(at)]
            self._may_fail_early |= bool(others)
            if self._failure is not None:  # nothing more runs until `finish` has raised it
                if self.is_retired:  # another thread's `finish` has just raised it
                    raise self._error()
                return self, self._submitted + 1
            with connection.calling("queue the kernel"):
                if self._semaphore is None:
                    self._connection = connection
                    self._semaphore = connection.hal.create_semaphore(0)
                wait = rt.HalFence(1 + len(others))
                for timeline, value in (self, self._submitted), *others:
                    wait.insert(timeline._semaphore, value)
                invoke, function, arguments, results = call
                arguments.push_ref(wait)
                arguments.push_ref(rt.HalFence.create_at(self._semaphore, self._submitted + 1))
                with self._completing:
                    self._pending.append((self._submitted + 1, (keep_alive, arguments)))
                    _busy.add(self)
                try:
                    self._submitted += 1  # first, because Ctrl-C strikes as a call returns
                    invoke(function, arguments, results)
                except IREE_ERRORS as error:  # as when a launch that it follows has just failed
                    self._fail_last(error)
                    return self, self._submitted + 1
            return self, self._submitted

    def has_reached(self, value: int) -> bool:
        """Whether launch number `value` is known to be done. It never waits."""
        return value <= self._done or self.is_retired

    def wait(self, value: int | None = None) -> None:
        """Waits for one launch, or all. It raises a failure, which `finish` will raise again."""
        self._advance(self._submitted if value is None else value)
        is_lost = value is None or value > self._done
        if self._failure is not None and is_lost and not self.is_retired:
            raise self._error()

    def finish(self) -> None:
        """Wait for all, and raise a failure for the last time."""
        self._advance(self._submitted)
        with self._completing:
            if not self._pending:
                _busy.discard(self)
            if self._failure is not None and not self.is_retired:
                self.is_retired = True
                raise self._error()

    def abandon(self) -> object:
        inherited = self._semaphore, self._pending
        self._semaphore, self._pending, self.is_retired = None, collections.deque(), True
        self._submitted = self._done
        self._submitting, self._completing = threading.RLock(), threading.RLock()
        _busy.discard(self)
        return inherited

    def _error(self) -> DeviceError:
        return DeviceError(
            f"a launch on a stream of {self.device} failed, and those after it did not run: "
            f"{self._failure}"
        )

    def _fail_last(self, error: Exception) -> None:
        """Fails a launch that IREE refused to queue. `finish` raises it, like any other failure."""
        with self._completing:
            self._may_fail_early = True
            if self._pending:
                self._pending.pop()
                self._submitted -= 1
        self._advance(self._submitted)
        self._semaphore.fail(reason(error))  # so that no other stream waits for it
        self._fail(error)

    def _advance(self, value: int) -> None:
        """Waits for launch number `value`, freeing what each finished launch kept alive."""
        try:
            while self._pending:
                self._complete(self._semaphore.query())
                if self._done >= min(value, self._submitted):
                    break
                # Part of the way, so that a long queue's memory is freed as it goes.
                with exiting.Awaited():
                    self._wait(min(value, self._done + 16), _WAIT_SECONDS)
        except IREE_ERRORS as error:
            self._fail(error)

    def _wait(self, value: int, seconds: float) -> None:
        assert self._connection
        self._connection.wait(self._semaphore, value, seconds)

    def _complete(self, reached: int) -> None:
        with self._completing:
            self._done = max(self._done, reached)
            while self._pending and self._pending[0][0] <= reached:
                self._pending.popleft()
            if not self._pending and self._failure is None:
                _busy.discard(self)

    def _fail(self, error: Exception) -> None:
        why = self._connection.explain(error) if self._connection else reason(error)
        with self._completing:
            self._failure = self._failure or why
            _busy.add(self)
            if self._may_fail_early:
                _never_freed.append(list(self._pending))
            self._pending.clear()


def finish_all(device: object) -> None:
    """Finishes every timeline of a device, and raises the first failure."""
    failures = []
    for timeline in list(_busy):
        if timeline.device is device:
            try:
                timeline.finish()
            except Error as error:
                failures.append(error)
    if failures:
        raise failures[0]


def release_all() -> None:
    """Wait for every stream, so that the arrays that they hold can be freed."""
    for timeline in list(_busy):
        with contextlib.suppress(Error):
            timeline.wait()


def release_finished() -> None:
    """Free what is done, for streams that were dropped with no `sync`."""
    for timeline in list(_busy):
        timeline._advance(0)


def _wait_at_exit() -> None:
    """Waits for what daemon threads queued during exit. It takes no lock: they may hold one."""
    for timeline in list(_busy):
        with contextlib.suppress(*IREE_ERRORS):
            if timeline._pending:
                timeline._wait(timeline._submitted, math.inf)


atexit.register(release_all)  # the interpreter is about to free memory that the work uses
exiting.at_last(_wait_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=release_all)  # a child would see arrays half written, for ever
