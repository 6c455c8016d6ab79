"""The quick seeded set, and proof that the harness notices each kind of fault."""

import ctypes
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.devices import IS_SIMULATED, gpu_device
from tests.fuzz import gradients, planted
from tests.fuzz.campaign import kind_of, random_scripts, tally
from tests.fuzz.comparing import without_views
from tests.fuzz.guarded import Guarded
from tests.fuzz.shrinking import shrink
from tests.fuzz.worker import Worker

_KERNELS = 10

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


@pytest.mark.thorough
@pytest.mark.parametrize(("place", "seed"), [("cpu", 0), ("gpu", 2)])
def test_compiled_kernels_agree_with_the_debugger_and_numpy(place, seed):
    target = gpu_device().kind if place == "gpu" else None
    counts = Counter()
    with Worker() as worker:
        for script in random_scripts(_KERNELS, seed, target):
            # The views take most of the time, and the run on Vulkan has them.
            outcome = worker.compare(without_views(script) if IS_SIMULATED else script)
            assert outcome.verdict != "failed", f"{outcome.detail}\n\n{script}"
            counts.update(tally(outcome))
    assert counts["agreed"] - counts["changed nothing"] >= _KERNELS - 2, counts


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        (None, ("agreed", "")),
        (planted.ignore_dependences, ("failed", "wrong values")),
        (planted.trust_every_index, ("failed", "crash: SIGSEGV")),
    ],
)
def test_a_planted_fault_is_reported(plant, kind):
    with Worker(plant) as worker:
        assert kind_of(worker.compare(_SHIFT)) == kind


def test_a_hang_is_reported():
    with Worker(cpu_seconds=1) as worker:
        assert kind_of(worker.compare("while True: pass")) == ("failed", "hang")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("plant", "detail"),
    [
        (planted.start_maxima_at_zero, "unlike NumPy"),
        (planted.promote_to_the_narrower, "unlike NumPy"),
        (planted.keep_default_floats_in_f32, "unlike NumPy"),
        (planted.fuse_every_product, "wrong values"),
    ],
)
def test_random_kernels_soon_meet_a_wrong_rule_of_arithmetic(plant, detail):
    with Worker(plant) as worker:
        kinds = (kind_of(worker.compare(without_views(x))) for x in random_scripts(60, 0))
        assert ("failed", detail) in kinds


@pytest.mark.thorough
def test_random_kernels_soon_meet_a_view():
    with Worker(planted.take_every_view_for_dense) as worker:
        details = (kind_of(worker.compare(script))[1] for script in random_scripts(5, 0))
        assert any(x in ("wrong values", "stray write", "crash: SIGSEGV") for x in details)


def test_the_oracle_imports_nothing_of_ours():
    script = "import sys, tests.fuzz.oracle; sys.exit('shark_tk' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_a_write_beside_a_buffer_is_noticed():
    guarded = Guarded(np.zeros(3, np.int32), at_end=True)
    assert guarded.is_intact()
    ctypes.memset(guarded.array.ctypes.data - 1, 0, 1)
    assert not guarded.is_intact()


def test_shrinking_keeps_only_what_the_failure_needs():
    shorter = shrink(_SHIFT, lambda script: "tkl.store(z" in script)
    assert shorter == _SHIFT.replace("    tkl.store(y, (1,), v1)\n", "")


@pytest.mark.thorough
@pytest.mark.parametrize(("place", "seed", "count"), [("cpu", 1, 16), ("gpu", 2, 6)])
def test_derived_gradients_agree_with_finite_differences(place, seed, count):
    target = gpu_device().kind if place == "gpu" else None
    counts = Counter()
    with Worker(compare=gradients.compare) as worker:
        for script in random_scripts(count, seed, target, gradients.write_script):
            outcome = worker.compare(script)
            assert outcome.verdict != "failed", f"{outcome.detail}\n\n{script}"
            counts.update(tally(outcome))
    assert counts["compiled"] >= count // 3, counts


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("plant", "kind"),
    [(planted.forget_overwrites, "wrong gradient"), (planted.share_no_gradient, "RaceError")],
)
def test_random_kernels_soon_meet_a_wrong_backward(plant, kind):
    with Worker(plant, compare=gradients.compare) as worker:
        scripts = random_scripts(40, 3, None, gradients.write_script)
        assert ("failed", kind) in (kind_of(worker.compare(x)) for x in scripts)
