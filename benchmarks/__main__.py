import argparse
import importlib.metadata
import os
import platform
import re
from pathlib import Path

from benchmarks import timing


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Times the kernel library."
    )
    parser.add_argument(
        "only", nargs="?", help="a pattern of case names. The docs are then left alone."
    )
    parser.add_argument("--rounds", type=int, default=9, help="the phases that each contender gets")
    return parser.parse_args()


def describe_machine(threads):
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    packages = "iree-base-runtime", "torch", "jax", "numba"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{model[1] if model else platform.processor()}, {threads} threads; {versions}"


def main():
    arguments = parse_arguments()
    timing.spare_allocation_cost()  # before the libraries start their threads

    import numba
    import torch

    import shark_tk as tk
    from benchmarks import cases, contest, overheads, report

    # JAX always takes every CPU that the process may use, so the others do too.
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for library in (tk, torch, numba):
        library.set_num_threads(threads)
    rounds = arguments.rounds
    peaks = timing.memory_bandwidth(rounds), timing.fma_peak(threads, rounds)
    machine, results = report.Machine(describe_machine(threads), *peaks), []
    print("Times are in milliseconds.", report.HEADER, sep="\n")
    for case in cases.CASES:
        if re.search(arguments.only or "", case.name):
            results.append(contest.run(case, contest.PEERS, rounds))
            print(report.row(results[-1], machine), flush=True)
    print(report.summary(results, machine))
    if arguments.only is None:
        print(costs := overheads.table(rounds))
        report.write(results, machine, costs)


main()
