"""`shark-tk ir`: one stage of a compilation, as SHARK_TK_DUMP_DIR would have it."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shark_tk.cli.subject import Subject
from shark_tk.errors import BadValueError
from shark_tk.targets import find_target

# Each stage's file in a dump, in order. Those from "launch" on need IREE's compiler to run.
_FILES = {
    "traced": "traced.tile",
    "simplified": "simplified.tile",
    "plan": "plan.txt",
    "dispatch": "isolated_benchmark.mlir",
    "launch": "launch.mlir",
    "llvm": "llvm.ll",
    "assembly": "assembly.*",
    "ptx": "assembly.ptx",
    "spirv": "spirv.mlir",
    "metal": "source.metal",
}
STAGES = tuple(_FILES)


def show_stage(options: argparse.Namespace) -> str:
    subject = Subject(options, find_target(options.target))
    with _dumping() as folder:
        (compilation,) = subject.planned().compilations
        if STAGES.index(options.stage) >= STAGES.index("launch"):
            compilation.compile()
        (dump,) = folder.glob(f"*-{compilation.key[:8]}")
        found = {stage: sorted(dump.glob(f"*-{file}")) for stage, file in _FILES.items()}
        if not found[options.stage]:
            raise BadValueError(
                f"the target {subject.target.name} has no stage `{options.stage}`. It has "
                f"{', '.join(stage for stage, paths in found.items() if paths)}."
            )
        return found[options.stage][0].read_text("utf-8")


@contextlib.contextmanager
def _dumping() -> Iterator[Path]:
    before = os.environ.get("SHARK_TK_DUMP_DIR")
    with tempfile.TemporaryDirectory(prefix="shark_tk-") as folder:
        os.environ["SHARK_TK_DUMP_DIR"] = folder
        try:
            yield Path(folder)
        finally:
            del os.environ["SHARK_TK_DUMP_DIR"]
            os.environ.update({"SHARK_TK_DUMP_DIR": before} if before else {})
