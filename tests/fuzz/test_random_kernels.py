"""The quick seeded set, and proof that the harness notices each kind of fault."""

import ctypes
from collections import Counter

import numpy as np
import pytest

from tests.devices import vulkan_device
from tests.fuzz import planted
from tests.fuzz.campaign import distinct_scripts, kind_of, tally
from tests.fuzz.guarded import Guarded
from tests.fuzz.shrinking import shrink
from tests.fuzz.worker import Worker

_KERNELS = 15

_SHIFT = """\
import shark_tk as tk
import shark_tk.lang as tkl

N = tkl.sym.N


@tk.gen.thread(1)
def kernel(y: tkl.KernelBuffer[N, tkl.i32], z: tkl.OutputBuffer[N, tkl.i32]):
    v1 = tkl.load(y, (0,), (200,))
    tkl.store(y, (1,), v1)
    tkl.store(z, (0,), v1)


SIZES = [{"N": 150}, {"N": 190}]
SEED = 0
TARGET = None
"""


@pytest.mark.parametrize(("target", "seed"), [(None, 0), (None, 1), ("vulkan", 2)])
def test_compiled_kernels_agree_with_the_debugger(target, seed):
    if target:
        vulkan_device()
    counts = Counter()
    with Worker() as worker:
        for script in distinct_scripts(_KERNELS, seed, target):
            outcome = worker.compare(script)
            assert outcome.verdict != "failed", f"{outcome.detail}\n\n{script}"
            counts.update(tally(outcome))
    assert counts["agreed"] - counts["changed nothing"] >= _KERNELS - 3, counts


@pytest.mark.parametrize(
    ("plant", "seconds", "kind"),
    [
        (None, 60, ("agreed", "")),
        (planted.ignore_hazards, 60, ("failed", "wrong values")),
        (planted.trust_every_index, 60, ("failed", "crash: SIGSEGV")),
        (planted.never_finish_planning, 1, ("failed", "hang")),
    ],
)
def test_a_planted_fault_is_reported(plant, seconds, kind):
    with Worker(plant, seconds) as worker:
        assert kind_of(worker.compare(_SHIFT)) == kind


def test_a_write_beside_a_buffer_is_noticed():
    guarded = Guarded(np.zeros(3, np.int32), at_end=True)
    assert guarded.is_intact()
    ctypes.memset(guarded.array.ctypes.data - 1, 0, 1)
    assert not guarded.is_intact()


def test_shrinking_keeps_only_what_the_failure_needs():
    shorter = shrink(_SHIFT, lambda script: "tkl.store(z" in script)
    assert shorter == _SHIFT.replace("    tkl.store(y, (1,), v1)\n", "")
