"""Compares scripts in a child process, so that a crash or a hang is only a failed case."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import traceback

from tests.fuzz.comparing import Outcome, compare

_CPU_SECONDS = 60
_WALL_SECONDS = 600


class Worker:
    """`prepare` runs in the child before its first script, and `compare` on each."""

    def __init__(self, prepare=None, cpu_seconds=_CPU_SECONDS, compare=compare):
        self._settings = prepare, cpu_seconds, compare
        self._process = self._pipe = None

    def __enter__(self):
        self._cache = tempfile.TemporaryDirectory(prefix="shark_tk-fuzz-")
        return self

    def __exit__(self, *exception):
        self._stop()
        self._cache.cleanup()

    def compare(self, script):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            arguments = theirs, self._cache.name, *self._settings
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send(script)
        try:
            if self._pipe.poll(_WALL_SECONDS):
                outcome = self._pipe.recv()
                if outcome.detail.startswith("DeviceError"):  # a GPU's fault lasts for the process
                    self._stop()
                return outcome
        except (EOFError, ConnectionError):
            self._process.join()
        code = self._stop()
        if -code in (signal.SIGPROF, signal.SIGKILL):
            return Outcome("failed", "hang")
        return Outcome("failed", f"crash: {signal.Signals(-code).name if code < 0 else code}")

    def _stop(self):
        if self._process is None:
            return None
        process, self._process = self._process, None
        process.kill()
        process.join()
        self._pipe.close()
        return process.exitcode


def _serve(pipe, cache, prepare, cpu_seconds, compare):
    os.environ["SHARK_TK_CACHE_DIR"] = cache
    faulthandler.disable()
    if prepare:
        prepare()
    while True:
        try:
            script = pipe.recv()
        except EOFError:
            return
        # The timer counts CPU time, so a busy machine does not look like a hang.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            outcome = compare(script)
        except Exception as error:
            outcome = Outcome("failed", f"{type(error).__name__}\n{traceback.format_exc(limit=-6)}")
        pipe.send(outcome)
