"""`shark-tk ir`: one stage of a compilation, as SHARK_TK_DUMP_DIR would have it."""

from __future__ import annotations

import argparse
import fnmatch
from typing import Any

from shark_tk.cli.options import KernelOptions, add_kernel_command
from shark_tk.compiler import dump
from shark_tk.errors import BadValueError
from shark_tk.export.backwards import specialization_of
from shark_tk.jit.backward import backward_of
from shark_tk.jit.builds import with_compiler
from shark_tk.jit.derivatives import check_differentiable, float_names
from shark_tk.jit.launcher import Launcher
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
    integers = [variable for variable, dtype in variant.dtypes.items() if not dtype.is_float]
    wanted = float_names((x for x in signature.passed if x.name not in variant.fixed), integers)
    if not (wanted and (outputs := float_names(signature.returned, integers))):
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
