"""The long run: `python -m tests.lang.random_python [--programs N] [--seed S]`."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from tests.lang.random_python import control_flow, settings
from tests.lang.random_python.comparing import verdict

GENERATORS = {"control_flow": control_flow, "settings": settings}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lang.random_python", description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="from each generator")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--generator", choices=GENERATORS, help="in place of both")
    options = parser.parse_args()
    folder, failures = Path(tempfile.mkdtemp(prefix="shark_tk-random-python-")), 0
    for name in [options.generator] if options.generator else GENERATORS:
        counts = Counter()
        for seed in range(options.seed, options.seed + options.programs):
            path = folder / f"{name}_{seed}.py"
            path.write_text(GENERATORS[name].module(seed))
            found = verdict(path)
            if found == "equal" or (found == "refused" and name == "control_flow"):
                counts[found] += 1
                path.unlink()
            else:
                counts["failed"] += 1
                print(f"{path}: {found}", flush=True)
        print(f"{name}: " + ", ".join(f"{n} {kind}" for kind, n in counts.items()), flush=True)
        failures += counts["failed"]
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
