"""Compares the code that two commits generate, and exits with 1 if any of it differs."""

import argparse
import shutil
import tempfile
from pathlib import Path

from tests.replay.comparing import ROOT, check_out, differences, record


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("before", nargs="?", default="HEAD", help="a commit; by default, HEAD")
    parser.add_argument("after", nargs="?", help="a commit; by default, the working tree")
    parser.add_argument("--kernels", type=int, default=300, help="how many random ones")
    parser.add_argument("--only", default="", help="a prefix of cases, such as library/matmul")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="shark_tk-replay-"))
    before, after = folder / "before", folder / "after"
    old = check_out(options.before, folder / "old")
    new = check_out(options.after, folder / "new") if options.after else ROOT
    record({old: before, new: after}, options.kernels, options.only)
    if not (diffs := differences(before, after)):
        parser.error(f"no case starts with {options.only!r}")
    changed = {name: diff for name, diff in diffs.items() if diff}
    for name, diff in changed.items():
        print(f"{name}: a diff of {len(diff.splitlines())} lines")
    print(f"{len(changed)} of {len(diffs)} cases differ")
    if not changed:
        shutil.rmtree(folder)
        return 0
    (folder / "changes.diff").write_text("".join(changed.values()), "utf-8")
    print(f"See {folder / 'changes.diff'}")
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
