"""Counts the launches that are queued on other libraries' streams, which IREE cannot see."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable

_BY_DEVICE: dict[Hashable, ForeignLaunches] = {}


class ForeignLaunches:
    """Those of one device. A `tk.Array` may share their memory, so IREE's work follows them."""

    def __init__(self, synchronize: Callable[[], object]) -> None:
        self.queued = ctypes.c_int32()  # native code counts here too
        self._finished, self._synchronize = 0, synchronize

    def wait(self) -> None:
        if (queued := self.queued.value) != self._finished:
            self._synchronize()
            self._finished = queued

    def wait_for_replays(self) -> None:
        """Waits for those that CUDA graphs have launched again too, which nothing counts."""
        if self.queued.value:
            self._finished = 0
            self.wait()


def launches_of(device: Hashable, synchronize: Callable[[], object]) -> ForeignLaunches:
    return _BY_DEVICE.get(device) or _BY_DEVICE.setdefault(device, ForeignLaunches(synchronize))


def wait_for_all() -> None:
    for launches in list(_BY_DEVICE.values()):
        launches.wait_for_replays()
