import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import page, timing

SECTIONS = "library", "programs", "drafts", "gradients", "gpt2", "llama"


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Times the library, whole programs, and two models."
    )
    parser.add_argument(
        "only",
        nargs="?",
        help=f"{', '.join(SECTIONS)}, or a pattern, which leaves the docs alone",
    )
    parser.add_argument("--rounds", type=int, default=9, help="the phases that each contender gets")
    return parser.parse_args()


def describe_machine(threads, *peers):
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    packages = "iree-base-runtime", *peers
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{model[1] if model else platform.processor()}, {threads} threads; {versions}"


def time_library(only, threads, rounds):
    import numba

    from benchmarks import cases, contest, overheads, report

    if not (chosen := [case for case in cases.CASES if re.search(only or "", case.name)]):
        return
    numba.set_num_threads(threads)
    peaks = timing.memory_bandwidth(rounds), timing.fma_peak(threads, rounds)
    machine = report.Machine(describe_machine(threads, "torch", "jax", "numba"), *peaks)
    results = []
    print("Times are in milliseconds.", report.HEADER, sep="\n")
    for case in chosen:
        results.append(contest.run(case, rounds))
        print(report.row(results[-1], machine), flush=True)
    print(report.summary(results, machine))
    if only is None:
        print(costs := overheads.table())
        report.write(results, machine, costs)


def time_programs(only, threads, rounds):
    from benchmarks import programs

    machine = describe_machine(threads, "torch", "numba")
    lines = [f"{machine}. Times are in microseconds.", "", programs.HEADER]
    print(*lines, sep="\n")
    for row in programs.rows(only, rounds):
        print(row, flush=True)
        lines.append(row)
    if only is None:
        page.rewrite("programs", "\n".join(lines))


def time_drafts(threads, rounds):
    command = sys.executable, "-m", "benchmarks.drafts", str(rounds)
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).rstrip()
    print(text := f"{describe_machine(threads, 'numba')}. Times are in milliseconds.\n\n{table}")
    page.rewrite("drafts", text)


def time_section(name, threads, rounds):
    """For a section whose module has a `table`."""
    module = importlib.import_module(f"benchmarks.{name}")
    machine = describe_machine(threads, "torch", *["transformers"] * (name != "gradients"))
    print(text := f"{machine}. Times are in milliseconds.\n\n{module.table(rounds)}")
    page.rewrite(name, text)


def main():
    arguments = parse_arguments()
    timing.spare_allocation_cost()  # before the libraries start their threads

    import torch

    import shark_tk as tk

    # JAX always takes every CPU that the process may use, so the others do too.
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for library in (tk, torch):
        library.set_num_threads(threads)
    only, rounds = arguments.only, arguments.rounds
    if only in (None, "library"):
        time_library(None, threads, rounds)
    if only in (None, "programs"):
        time_programs(None, threads, rounds)
    if only in (None, "drafts"):
        time_drafts(threads, rounds)
    for name in "gradients", "gpt2", "llama":
        if only in (None, name):
            time_section(name, threads, rounds)
    if only not in (None, *SECTIONS):
        time_programs(only, threads, rounds)
        time_library(only, threads, rounds)


main()
