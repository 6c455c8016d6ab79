"""The long run: `python -m tests.fuzz [--kernels N] [--seed S] [--target vulkan]`."""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

from tests.devices import GPUS
from tests.fuzz import gradients
from tests.fuzz.campaign import kind_of, random_scripts, tally
from tests.fuzz.comparing import compare, without_views
from tests.fuzz.shrinking import shrink
from tests.fuzz.worker import Worker


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--kernels", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--target", choices=GPUS, help="in place of the CPU")
    parser.add_argument("--out", type=Path, help="the folder for the scripts that do not agree")
    parser.add_argument("--no-shrink", action="store_true", help="keep failing scripts whole")
    parser.add_argument("--plain", action="store_true", help="skip views and batch dims: faster")
    parser.add_argument("--grad", action="store_true", help="check derived gradients instead")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    counts, folder = Counter(), options.out
    write, check = (gradients.write_script, gradients.compare) if options.grad else (None, compare)
    with Worker(compare=check) as worker:
        scripts = random_scripts(options.kernels, options.seed, options.target, write)
        for number, script in enumerate(
            map(without_views, scripts) if options.plain else scripts, 1
        ):
            outcome = worker.compare(script)
            counts.update(tally(outcome))
            if outcome.verdict == "failed" and not options.no_shrink:
                kind = kind_of(outcome)
                script = shrink(script, lambda x, kind=kind: kind_of(worker.compare(x)) == kind)
                outcome = worker.compare(script)
            if outcome.verdict in ("failed", "invalid"):
                folder = folder or Path(tempfile.mkdtemp(prefix="shark_tk-fuzz-failures-"))
                folder.mkdir(parents=True, exist_ok=True)
                path = folder / f"{outcome.verdict}_{options.seed}_{number}.py"
                path.write_text(script)
                print(f"{path}: {outcome.detail}\n", flush=True)
            if number % 20 == 0 or number == options.kernels:
                print(", ".join(f"{n} {name}" for name, n in counts.items()), flush=True)
    return bool(counts["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
