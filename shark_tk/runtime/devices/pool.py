"""Keeps freed buffers for reuse, since a vendor's driver waits for the whole device to free one."""

from __future__ import annotations

from typing import Any

_MAX_BUFFERS = 64


class BufferPool:
    """It takes no lock, as a finaliser may call it at any time. Each step is one call on a dict."""

    def __init__(self) -> None:
        self._buffers: dict[int, tuple[int, Any]] = {}  # with their sizes, the oldest first

    def take(self, size: int) -> Any:
        """A buffer of exactly this size, or None."""
        for key, (found, _) in reversed(list(self._buffers.items())):
            if found == size and (entry := self._buffers.pop(key, None)):
                return entry[1]
        return None

    def give(self, buffer: Any, max_bytes: int) -> None:
        """Keeps a buffer, and drops the oldest that no longer fit."""
        if (size := buffer.byte_length()) > max_bytes:
            return
        self._buffers[id(buffer)] = size, buffer
        for count, (key, (size, _)) in enumerate(reversed(list(self._buffers.items()))):
            max_bytes -= size
            if max_bytes < 0 or count >= _MAX_BUFFERS:
                self._buffers.pop(key, None)

    def clear(self) -> None:
        self._buffers.clear()
