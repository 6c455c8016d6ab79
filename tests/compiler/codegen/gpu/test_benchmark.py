"""The GPU benchmark's harness, on small tensors on the CPU."""

import types

import pytest

from benchmarks import gpu

CONTESTS = list(gpu.contests(5, 40, 24))


@pytest.mark.thorough
def test_every_contest_passes_its_check_and_gets_a_row():
    entries = [(x, gpu.checked_contenders(x, "cpu", None)) for x in CONTESTS]
    rows = list(gpu.table(entries, 1, lambda: None))[2:]
    assert [row.split(" | ")[0] for row in rows] == [f"| {x.name}" for x in CONTESTS]
    assert "microseconds: shark_tk " in gpu.launch_costs("cpu", None, 1, lambda: None)


def test_a_contender_with_wrong_values_is_never_timed():
    peers = types.SimpleNamespace(softmax=lambda x: x.softmax(-1) * 1.001)
    with pytest.raises(AssertionError, match="Triton is wrong on softmax 5x40 float32"):
        gpu.checked_contenders(CONTESTS[0], "cpu", peers)
