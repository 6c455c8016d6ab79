"""Runs a command under supervisor.py, so that no process or file outlives it or its caller."""

from __future__ import annotations

import contextlib
import marshal
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from shark_tk.compiler import cancelling

# With no site packages, and without this package's folder on the path.
_SUPERVISOR = "-S", "-P", str(Path(__file__).with_name("supervisor.py"))


class Outcome(NamedTuple):
    status: int | None  # negative for a signal, and None if the time ran out
    files: dict[str, bytes]  # what the command wrote, with "stdout" and "stderr"


def run(
    command: Sequence[str], variables: Mapping[str, str], files: Mapping[str, bytes], seconds: float
) -> Outcome:
    """In a new folder that holds `files`. Raises OSError if the command cannot be started."""
    folder = os.path.join(tempfile.gettempdir(), f"shark_tk-{os.urandom(8).hex()}")
    request = os.getpid(), folder, list(command), dict(variables), dict(files), seconds
    pipe = subprocess.PIPE
    # In a session of its own, it can still clean up after a signal to our whole process group.
    with subprocess.Popen(
        [sys.executable, *_SUPERVISOR], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    ) as supervisor:
        requests, replies, errors = supervisor.stdin, supervisor.stdout, supervisor.stderr
        assert requests and replies and errors
        try:
            marshal.dump(request, requests)
            requests.flush()
            with cancelling.on_cancel(lambda: _ask_to_stop(requests)):
                return Outcome(*marshal.load(replies))
        except (EOFError, BrokenPipeError):  # the supervisor itself has died
            _kill_group(supervisor.pid)
            complaint = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            shutil.rmtree(folder, ignore_errors=True)
            if complaint:
                raise OSError(complaint) from None
            if status := supervisor.wait():
                return Outcome(status, {"stdout": b"", "stderr": b""})
            raise OSError("its process was killed") from None  # SIGCHLD is ignored, so no status
        finally:
            with contextlib.suppress(OSError):  # what it did not read cannot be flushed
                requests.close()


def _ask_to_stop(requests: IO[bytes]) -> None:
    """Closing the pipe is not enough, since a fork on another thread may hold it open."""
    with contextlib.suppress(OSError, ValueError):  # it has ended already
        requests.write(b"\n")
        requests.flush()


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
