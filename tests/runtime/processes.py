"""For tests that run shark_tk in a child process, and act on the processes below it."""

import contextlib
import sys
import textwrap
import time

import psutil
import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and affinity masks")

# The start of a script. `check(n)` compiles a new kernel for each n, and checks its result.
_PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import shark_tk as tk
import shark_tk.lang as tkl

N = tkl.sym.N

@tk.gen.kernel(N)
def add(x: tkl.InputBuffer[N, tkl.i32], y: tkl.OutputBuffer[N, tkl.i32], n: tkl.Const):
    y[tkl.program_id(0)] = x[tkl.program_id(0)] + n

def check(n=1):
    assert add(np.int32([1, 2]), n).tolist() == [1 + n, 2 + n]
"""


def script(body):
    return _PRELUDE + textwrap.dedent(body)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stopped_compiler(parent):
    """Catches IREE's compiler at work below a child that keeps compiling, and holds it still."""

    def catch():
        assert parent.poll() is None, parent.communicate()
        for process in psutil.Process(parent.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "iree-compile":
                    process.suspend()
                    while is_alive(process):
                        if process.status() == psutil.STATUS_STOPPED:
                            return process

    return eventually(catch)


def eventually(condition):
    """Its first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value
