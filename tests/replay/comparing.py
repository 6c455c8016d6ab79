"""Records the IR of two versions of the package, and compares it."""

import difflib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def check_out(commit, folder):
    """The package alone. The kernels always come from the working tree."""
    command = ["git", "archive", "--end-of-options", commit, "shark_tk"]
    archive = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def record(folders, kernels, prefix):
    """`folders` maps each that holds a `shark_tk` to the one for its IR. All run at once."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.replay.recording", out, str(kernels), prefix],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))},
        )
        for source, out in folders.items()
    ]
    if any([process.wait() for process in processes]):  # noqa: C419 (each must be waited for)
        raise SystemExit("the IR could not be recorded")


def differences(before, after):
    """The unified diff of each case, by name. It is empty where nothing has changed."""
    names = {path.relative_to(side) for side in (before, after) for path in side.rglob("*.mlir")}
    diffs = {}
    for name in sorted(names):
        old, new = (side / name for side in (before, after))
        lines = [path.read_text("utf-8").splitlines(keepends=True) for path in (old, new)]
        diff = () if lines[0] == lines[1] else difflib.unified_diff(*lines, str(old), str(new))
        diffs[name.with_suffix("").as_posix()] = "".join(diff)
    return diffs
