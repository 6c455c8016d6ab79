import functools
import re
import statistics
import sys

import numpy as np

from benchmarks import timing
from benchmarks.drafts import DRAFTS


def main(rounds, only=""):
    timing.spare_allocation_cost()
    print("| First draft | shark_tk | Numba | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for name, make_inputs, *sides in DRAFTS:
        if re.search(only, name):
            inputs = make_inputs(np.random.default_rng(0))
            ours, peer = (functools.partial(side, *inputs) for side in sides)
            np.testing.assert_allclose(ours(), peer(), rtol=1e-9, atol=1e-9, err_msg=name)
            ours, peer = timing.race({"ours": ours, "peer": peer}, int(rounds)).values()
            ratios.append(peer / ours)
            print(
                f"| {name} | {ours * 1e3:.3g} | {peer * 1e3:.3g} | {ratios[-1]:.2f} |", flush=True
            )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}.")


main(*sys.argv[1:])
