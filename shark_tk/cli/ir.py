"""`shark-tk ir`: one stage of a compilation, as SHARK_TK_DUMP_DIR would have it."""

from __future__ import annotations

import argparse
import fnmatch
from collections.abc import Sequence
from typing import Any

from shark_tk.cli.options import KernelOptions, add_kernel_command
from shark_tk.compiler import dump
from shark_tk.errors import BadValueError
from shark_tk.export.backwards import specialization_of
from shark_tk.jit.backward import backward_of
from shark_tk.jit.builds import with_compiler
from shark_tk.jit.derivatives import check_differentiable, may_be_float
from shark_tk.jit.launcher import Launcher
from shark_tk.lang.signature import Parameter, dtype_variables
from shark_tk.targets import find_target

# Each stage's file in a dump, in order. Those from "launch" on need IREE's compiler to run.
_FILES = {
    "traced": "traced.tile",
    "simplified": "simplified.tile",
    "plan": "plan.txt",
    "schedule": "schedule.txt",
    "dispatch": "isolated_benchmark.mlir",
    "launch": "launch.mlir",
    "llvm": "llvm.ll",
    "assembly": "assembly.*",
    "ptx": "assembly.ptx",
    "spirv": "spirv.mlir",
    "metal": "source.metal",
}
_STAGES = tuple(_FILES)
_SEPARATOR = "\n// -----\n\n"  # as `--split-input-file` takes it


def register(commands: Any) -> None:
    parser = add_kernel_command(commands, "ir", _run, "print a kernel's IR")
    parser.add_argument(
        "--stage", choices=_STAGES, default="dispatch", help="default: test dispatch IR"
    )
    parser.add_argument(
        "--grad", action="store_true", help="print each dispatch of the derived backward instead"
    )


def _run(options: argparse.Namespace) -> str:
    given = KernelOptions(options, find_target(options.target))
    launchers = _backward_dispatches(given) if options.grad else [given.launcher]
    return _SEPARATOR.join(_stage(given, launcher, options.stage) for launcher in launchers)


def _backward_dispatches(given: KernelOptions) -> list[Launcher]:
    check_differentiable(given.launcher.definition)
    given.lower()  # for its errors
    variant, signature = given.variants[0], given.signature

    def floats(parameters: Sequence[Parameter]) -> tuple[str, ...]:
        present = (x for x in parameters if may_be_float(x) and x.name not in variant.fixed)
        return tuple(
            x.name for x in present if all(variant.dtypes[t].is_float for t in dtype_variables([x]))
        )

    if not ((wanted := floats(signature.passed)) and (outputs := floats(signature.returned))):
        raise BadValueError(f"`{given.name}` needs a float input and a float output for --grad")
    backward = backward_of(given.launcher, wanted, outputs)
    plan = backward.plan(specialization_of(backward, variant, given.target), given.target, {})
    return [*filter(None, [plan.measuring]), *plan.launchers]


def _stage(given: KernelOptions, launcher: Launcher, name: str) -> str:
    with dump.capturing() as captured:
        _, build = given.lower(launcher)
        if _STAGES.index(name) >= _STAGES.index("launch"):
            with_compiler(build.compilation.vmfb)
    texts = captured[build.compilation.key]
    found = {stage: fnmatch.filter(texts, file) for stage, file in _FILES.items()}
    if not found[name]:
        raise BadValueError(
            f"the target {given.target.name} has no stage `{name}`. It has "
            f"{', '.join(stage for stage, files in found.items() if files)}."
        )
    return texts[found[name][0]].encode(errors="replace").decode()
