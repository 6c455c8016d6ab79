"""Triton's PTX gives right values on the simulator, and ours costs about as much."""

import json

import pytest

from tests.devices import GPU, unavailable
from tests.launching import run_python
from tests.simulator.beside_triton import CASES, TRITON, Measures

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(GPU != "cuda", reason="it runs PTX")]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_values_and_counts(simulator, architecture, tmp_path):
    if not TRITON.exists():
        unavailable("`make test-simulator` gets Triton")
    source = "from tests.simulator.beside_triton import main; main()"
    printed = run_python(tmp_path, source, SIMULATED_CUDA=architecture, TRITON_HOME=tmp_path)
    found = json.loads(printed)
    assert found.keys() == CASES.keys()
    for name, pair in found.items():
        ours, theirs = (Measures(**x) for x in pair)
        assert (ours.spilled_bytes, ours.bank_conflicts) == (0, 0), name
        assert ours.sectors <= 1.1 * theirs.sectors, name
        assert 0 < ours.instructions <= 1.3 * theirs.instructions, name
