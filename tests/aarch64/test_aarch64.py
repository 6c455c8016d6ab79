"""The code for 64-bit Arm gives right values."""

import re

import numpy as np
import pytest

from tests.aarch64.emulation import Emulated
from tests.compiler.codegen.cpu.test_narrow_products import bf16, blocked, check
from tests.fuzz import comparing
from tests.fuzz.campaign import random_scripts
from tests.kernels import test_backward
from tests.kernels.cases import CASES
from tests.schedules import schedule_of

pytestmark = pytest.mark.thorough
PLAIN, DOT, BF16 = "cpu:aarch64", "cpu:aarch64-dotprod", "cpu:aarch64-dotprod-bf16"
_KERNELS = 8


@pytest.mark.parametrize(
    "name",
    [
        *(x for x in CASES if " " not in x),
        "pack_int4 rows",
        "pack_int4 quantized",
        "attention decoding",
    ],
)
def test_the_library_and_its_gradients(name):
    with Emulated() as context:
        test_backward.check(CASES[name])
    assert context.launches


@pytest.mark.parametrize(
    ("target", "left", "right", "transposed", "instruction"),
    [
        (PLAIN, bf16, bf16, "", None),
        (DOT, np.int8, np.int8, "", "sdot"),
        (DOT, np.uint8, np.uint8, "b", "udot"),
        (DOT, np.uint8, np.int8, "b", None),
        (BF16, bf16, bf16, "b", "bfdot"),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_each_form_of_product(target, left, right, transposed, instruction):
    kernel = blocked(transposed=transposed)
    with Emulated(target):
        arguments = check(kernel, left, right, transposed)
    schedule = schedule_of(kernel, *arguments, target=target)
    assert "skinny GEMM" in schedule and "register-blocked GEMM" in schedule
    assert re.findall(r"by llvm\.aarch64\.neon\.(\w+)", schedule) == [instruction] * bool(
        instruction
    )


def test_random_kernels(monkeypatch):
    monkeypatch.setattr(comparing, "_context", lambda target: Emulated())
    monkeypatch.setattr(comparing, "_VARIED_LAUNCHES", 0)  # test dispatch IR has no views
    agreed = 0
    for script in random_scripts(_KERNELS, 3):
        outcome = comparing.compare(script.replace("tkl.OutputBuffer", "tkl.KernelBuffer"))
        assert outcome.verdict != "failed", f"{outcome.detail}\n\n{script}"
        agreed += outcome.verdict == "agreed" and outcome.changed > 0
    assert agreed >= _KERNELS - 3
