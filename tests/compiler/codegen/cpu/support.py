"""Inputs and targets for the tests of the CPU back end."""

import numpy as np
import pytest

import shark_tk as tk
from tests.devices import unless_the_host_is_avx2

AVX2 = "cpu:x86-64-v3"  # 8 lanes and 16 registers, so that a schedule is the same on every machine
ALSO_AVX2 = pytest.param(AVX2, marks=[unless_the_host_is_avx2, pytest.mark.thorough])
rng = np.random.default_rng(0)


def integers(*shape, dtype=np.float32):
    """Small enough that every product and sum is exact."""
    return rng.integers(-8, 8, shape).astype(dtype)


def runnable(target):
    """A context that runs launches on the target, or skips the test if this machine cannot."""
    try:
        return tk.gen.TestLaunchContext(target=target)
    except tk.Error as error:
        pytest.skip(str(error))
