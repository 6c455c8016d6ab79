"""Feeds generated scripts to a worker, and counts what comes of them."""

import random
from collections import Counter

from tests.fuzz.generator import write_script


def random_scripts(count, seed, target=None, write=None):
    seeds = random.Random(seed)
    return [(write or write_script)(seeds.randbytes(8), target) for _ in range(count)]


def tally(outcome):
    counts = Counter({"kernels": 1, outcome.verdict: 1})
    counts.update(compiled=int(outcome.launches > 0), launches=outcome.launches)
    counts["changed nothing"] = outcome.verdict == "agreed" and not outcome.changed
    return counts


def kind_of(outcome):
    return outcome.verdict, outcome.detail.partition("\n")[0]
