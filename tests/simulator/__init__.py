"""A GPU simulator, which stands in for NVIDIA's or AMD's driver.

It interprets the real PTX a warp at a time, on asynchronous streams. A misaligned or stray access,
a divergent barrier or a race in shared memory is a fault of the device, whose name says which. It
cannot show timing, weak memory order, or the error of an approximate instruction.

    native/           the interpreter and the driver, in C++
    building.py       compiles those
    ptx.py            launches PTX that shark_tk did not compile
    beside_triton.py  counts the costs of our kernels and of Triton's
    amd.py            turns the LLVM IR behind AMD's machine code into something that it can run

SIMULATED_CUDA and SIMULATED_HIP choose the architectures, which are sm_80 and gfx942 by default.
"""

import contextlib
import ctypes
import functools
import os
import time

from tests.simulator import building


class Counts(ctypes.Structure):
    """An instruction counts once for a warp. A conflict is a pass beyond the least."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            "launches",
            "instructions",
            "matrix_instructions",
            "sectors",
            "async_copies",
            "bank_conflicts",
            "bank_conflicts_in_loops",
        )
    ]


class Simulator:
    def __init__(self, kind):
        path = building.library(kind)
        # IREE and shark_tk ask for the library by its bare name, and so get this one.
        self.library = ctypes.CDLL(str(path))
        self.library.simulator_trace.restype = ctypes.c_char_p
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
            filter(None, [str(path.parent), os.environ.get("LD_LIBRARY_PATH")])
        )

    @contextlib.contextmanager
    def counting(self):
        """Gives `Counts` that are filled in at the end, for the launches that have run."""
        self.library.simulator_take_counts(ctypes.byref(counts := Counts()))
        yield counts
        self.library.simulator_take_counts(ctypes.byref(counts))

    @contextlib.contextmanager
    def tracing(self, until=""):
        """Gives a list that is filled in at the end, with each call's name and stream.

        It waits a while for a call whose name has `until`, which another thread may make.
        """
        self.library.simulator_trace(True)
        yield (calls := [])
        text, deadline = "", time.monotonic() + 30
        while until not in text and time.monotonic() < deadline:
            time.sleep(0.001)
            text += self.library.simulator_trace(True).decode()
        text += self.library.simulator_trace(False).decode()
        calls += [(name, int(stream)) for name, stream in map(str.split, text.splitlines())]

    @contextlib.contextmanager
    def held(self):
        """No kernel starts meanwhile, so a call that waits for one would never return."""
        self.library.simulator_hold(True)
        try:
            yield
        finally:
            self.library.simulator_hold(False)


@functools.cache
def install(kind):
    """Gives this process and its children simulated devices. Call it before any is looked for."""
    if kind == "hip":
        from tests.simulator import amd

        amd.translate_each_build()
    return Simulator(kind)
