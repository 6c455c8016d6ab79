"""Error types, and the source locations that they and the IR carry."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import warnings
from dataclasses import dataclass
from types import CodeType, FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARY = _PACKAGE + "kernels" + os.sep


def is_internal(filename: str) -> bool:
    """Whether a file is part of the implementation. The kernel library counts as user code."""
    return filename.startswith(_PACKAGE) and not filename.startswith(_LIBRARY)


@dataclass(frozen=True, slots=True)
class Location:
    """A place in a user's source. Columns are looked up only when an error is shown."""

    code: CodeType
    line: int
    instruction: int = -1

    @staticmethod
    def of_caller() -> Location | None:
        """The innermost frame that belongs to the user."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if is_users(frame):
                return Location(frame.f_code, frame.f_lineno, frame.f_lasti)
            frame = frame.f_back
        return None

    @property
    def filename(self) -> str:
        return self.code.co_filename

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    def excerpt(self) -> str:
        """The file, line and source text, with carets under the expression."""
        heading = f'  File "{self.filename}", line {self.line}'
        text = linecache.getline(self.filename, self.line).rstrip()
        if not text:
            return heading
        indent = len(text) - len(text.lstrip())
        lines = [heading, "    " + text[indent:]]
        if columns := self._columns(text):
            start, stop = columns
            lines.append("    " + " " * (start - indent) + "^" * (stop - start))
        return "\n".join(lines)

    def _columns(self, text: str) -> tuple[int, int] | None:
        if self.instruction < 0:
            return None
        positions = itertools.islice(self.code.co_positions(), self.instruction // 2, None)
        first, last, start, stop = next(positions, (None, None, None, None))
        if first != self.line or start is None or stop is None:
            return None
        raw = text.encode()  # Python counts columns in UTF-8 bytes
        before, upto = raw[:start], raw[:stop] if last == first else raw
        return len(before.decode(errors="ignore")), len(upto.decode(errors="ignore"))


def is_users(frame: FrameType) -> bool:
    """False for our own frames, and for libraries that can stand between a user's line and us."""
    if is_internal(frame.f_code.co_filename):
        return False
    library = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_generated = frame.f_code.co_filename == "<string>"  # as for a dataclass or a named tuple
    if is_generated and (library == "shark_tk" or library.startswith("namedtuple_")):
        return False
    return library not in ("contextlib", "functools", "numpy", "torch")


class Error(Exception):
    """The base of every error that shark_tk raises."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.location = location

    def __str__(self) -> str:
        message = str(self.args[0])
        return f"{message}\n{self.location.excerpt()}" if self.location else message

    def __reduce__(self) -> tuple[type[Error], tuple[str]]:
        return type(self), (str(self),)  # code objects do not pickle


class BadValueError(Error, ValueError):
    """A shape, size or value is wrong."""


class BadTypeError(Error, TypeError):
    """A type or dtype is wrong."""


class BadIndexError(BadValueError, IndexError):
    """A subscript does not fit what it indexes."""


class NoSuchNameError(BadTypeError, AttributeError):
    """An attribute does not exist. It is an AttributeError so that `hasattr` works."""


class BadVariableError(BadValueError, BadTypeError):
    """A variable or an object is used in a way that depends on what only a run can know."""


class LimitError(BadValueError):
    """A kernel exceeds one of the stated limits."""


class OutOfMemoryError(LimitError, MemoryError):
    """An array does not fit in the memory that is left."""


class DeviceError(BadValueError):
    """A device is absent or has failed, a stream is closed, or an array is on another device."""


class ExportError(Error, BufferError):
    """An array cannot be shared as asked. DLPack's consumers expect a BufferError."""


class GradientError(Error, RuntimeError):
    """A gradient was asked for, and there is none to give."""


class CompileError(Error):
    """The compiler failed on a valid kernel."""


class RaceError(Error):
    """Two programs touch one element, and at least one of them writes it."""


class KernelWarning(UserWarning):
    """A kernel runs, but probably not as its author meant."""


class PluginWarning(UserWarning):
    """A back end is broken, and is left out."""


def warn_at(message: str, location: Location | None) -> None:
    """Gives a KernelWarning on the user's line."""
    filename, line = (location.filename, location.line) if location else ("<kernel>", 0)
    warnings.warn_explicit(message, KernelWarning, filename, line)
