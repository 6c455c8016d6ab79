"""Locks that survive a fork."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """Re-entrant, and one for each process: a child could inherit its parent's while it is held."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *exception: object) -> None:
        if lock := self._locks.get(os.getpid()):
            lock.release()
