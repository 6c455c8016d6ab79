"""Imports IREE's runtime when it is first needed. The debugger never needs it."""

from __future__ import annotations

import functools
import importlib
import mmap

from shark_tk.errors import DeviceError, OutOfMemoryError
from shark_tk.runtime import exiting, interrupts

_ROOM_BYTES = 24 << 20  # for its library, and the stacks of the first threads


@functools.cache
def load_runtime() -> None:
    """An interrupt or a failed allocation while its extension starts would abort the process."""
    try:
        mmap.mmap(-1, _ROOM_BYTES).close()
    except (MemoryError, OSError):
        raise OutOfMemoryError("cannot load IREE's runtime: there is too little memory") from None
    interrupts.shielded(_import)


def _import() -> None:
    with exiting.Awaited():
        try:
            importlib.import_module("iree.runtime")
        except (ImportError, MemoryError, OSError) as error:
            raise DeviceError(
                f"cannot load IREE's runtime: memory is short, or it is not installed ({error!r})"
            ) from error
