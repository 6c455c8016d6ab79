"""The replay reports a change in generated code, and no other change."""

import shutil

import pytest

from tests.replay.comparing import ROOT, differences, record


@pytest.mark.thorough
def test_only_the_cases_whose_code_changes_are_reported(tmp_path):
    edited = tmp_path / "edited"
    shutil.copytree(ROOT / "shark_tk", edited / "shark_tk")
    with (edited / "shark_tk" / "__init__.py").open("a") as file:
        file.write("\nlang.exp = lang.exp2\n")
    sides = {ROOT: tmp_path / "before", edited: tmp_path / "after"}
    for prefix in ("examples/softmax/cuda", "examples/spmv/vulkan", "random/0/cpu"):
        record(sides, 1, prefix)
    diffs = differences(*sides.values())
    assert len(diffs) == 5
    assert [name for name, diff in diffs.items() if diff] == [
        "examples/softmax/cuda-sm_80",
        "examples/softmax/cuda-sm_90+tensor-cores",
    ]
