"""Turns IREE's exceptions into ours."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from shark_tk.errors import DeviceError, Error, OutOfMemoryError
from shark_tk.runtime import exiting

IREE_ERRORS = RuntimeError, ValueError, IndexError


def reason(error: BaseException) -> str:
    """IREE's message, without the place in its source or the calls that led there."""
    first_line = str(error).partition("\n")[0]
    return first_line.partition("; ")[2].partition("; while ")[0].rstrip(": ") or first_line


@contextlib.contextmanager
def translating(failure: str) -> Iterator[None]:
    """Surrounds calls into IREE."""
    try:
        with exiting.Awaited():
            yield
    except Error:
        raise
    except Exception as error:  # a plug-in can raise anything
        words = "RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "OutOfMemory"
        if isinstance(error, MemoryError) or any(word in str(error) for word in words):
            raise OutOfMemoryError(f"{failure}: it is out of memory ({reason(error)})") from None
        raise DeviceError(f"{failure}: {reason(error)}") from error
