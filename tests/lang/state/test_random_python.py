"""The quick seeded sets, and proof that they notice a fault."""

from collections import Counter

import pytest

from shark_tk.lang.state.effects import RegionEffects
from shark_tk.lang.state.guards import Guards
from tests.lang.random_python import control_flow, settings
from tests.lang.random_python.comparing import verdict


def verdicts(generator, seeds, folder):
    for seed in seeds:
        path = folder / f"program_{seed}.py"
        path.write_text(generator.module(seed))
        yield verdict(path)


@pytest.mark.thorough
def test_state_under_control_flow_is_right_or_refused(tmp_path):
    counts = Counter(verdicts(control_flow, range(50), tmp_path))
    assert set(counts) == {"equal", "refused"}
    assert counts["equal"] >= 17  # refusing everything would pass too


def test_no_launch_runs_a_stale_trace(tmp_path):
    assert set(verdicts(settings, range(50), tmp_path)) == {"equal"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("generator", "cls", "method", "result"),
    [(control_flow, RegionEffects, "conflicts", []), (settings, Guards, "is_current", True)],
)
def test_a_planted_fault_is_noticed(generator, cls, method, result, tmp_path, monkeypatch):
    monkeypatch.setattr(cls, method, lambda self: result)
    assert any("Python gave" in found for found in verdicts(generator, range(100), tmp_path))
