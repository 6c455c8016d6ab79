"""Imports IREE's runtime when it is first needed. The debugger never needs it."""

from __future__ import annotations

import functools
import importlib

from shark_tk.errors import DeviceError
from shark_tk.runtime import exiting, interrupts


@functools.cache
def load_runtime() -> None:
    """An exception while its extension module starts would abort the process."""
    interrupts.shielded(_import)


def _import() -> None:
    with exiting.Awaited():
        try:
            importlib.import_module("iree.runtime")
        except (ImportError, MemoryError, OSError) as error:
            raise DeviceError(
                f"cannot load IREE's runtime: memory is short, or it is not installed ({error!r})"
            ) from error
