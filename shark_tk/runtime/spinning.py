"""Keeps a driver's spinning threads from taking the cores that real work needs. Linux only."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_TASKS = Path("/proc/self/task")
_LOWEST_PRIORITY = 19
_SETTLING_SECONDS = 0.005
_LOOKS = 3


@contextlib.contextmanager
def demoting_spinners() -> Iterator[None]:
    """Of the native threads that start inside, those that run on with no work get low priority."""
    before = _native_threads()
    yield
    busy = _native_threads() - before
    for _ in range(_LOOKS):
        time.sleep(_SETTLING_SECONDS)
        busy = set(filter(_is_running, busy))
    for thread in busy:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread, _LOWEST_PRIORITY)


def _native_threads() -> set[int]:
    every = {int(task.name) for task in _TASKS.glob("*")}
    return every - {thread.native_id for thread in threading.enumerate()}


def _is_running(thread: int) -> bool:
    try:
        return (_TASKS / str(thread) / "stat").read_text().rpartition(")")[2].split()[0] == "R"
    except OSError:
        return False
