"""Feeds generated scripts to a worker, and counts what comes of them."""

from collections import Counter

import hypothesis

from tests.fuzz.generator import scripts


def distinct_scripts(count, seed, target=None, write=None):
    found = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(scripts(target, write))
    def collect(script):
        found[script] = None

    collect()
    return list(found)[-count:]  # the very first is the same for every seed


def tally(outcome):
    counts = Counter({"kernels": 1, outcome.verdict: 1})
    counts.update(compiled=int(outcome.launches > 0), launches=outcome.launches)
    counts["changed nothing"] = outcome.verdict == "agreed" and not outcome.changed
    return counts


def kind_of(outcome):
    return outcome.verdict, outcome.detail.partition("\n")[0]
