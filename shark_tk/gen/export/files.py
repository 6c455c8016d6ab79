"""Reads and writes the files that users name."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shark_tk.errors import BadTypeError, Error


class FileError(Error, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


def read_file(path: Any) -> bytes:
    with _reporting("read", path):
        return _regular(path).read_bytes()


def write_file(path: Any, content: bytes) -> None:
    """Readers see the old file or the whole new one, whatever fails."""
    with _reporting("write", path):
        final = _regular(path)
        partial = final.with_name(f".shark_tk-{os.urandom(8).hex()}.partial")
        try:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(final, partial)
            os.replace(partial, final)
        finally:
            partial.unlink(missing_ok=True)


def _regular(path: Any) -> Path:
    """Links are followed, so that they stay links. A pipe would hang, and a device be replaced."""
    real = Path(os.path.realpath(os.fsdecode(path)))
    if real.exists() and not real.is_file():
        raise OSError("it is not a regular file")
    return real


@contextlib.contextmanager
def _reporting(verb: str, path: Any) -> Iterator[None]:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"expected the path of a file to {verb}, but got {type(path).__name__}")
    try:
        yield
    except (OSError, ValueError) as error:  # a null character is a ValueError
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        reason = getattr(error, "strerror", None) or error
        raise kind(f"cannot {verb} {os.fsdecode(path)}: {reason}") from error
