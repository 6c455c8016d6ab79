"""`shark-tk compile`: an exported file, and on request a test case for IREE's own tools."""

from __future__ import annotations

import argparse
import stat
from pathlib import Path

from shark_tk.cli.cases import TestCase
from shark_tk.cli.subject import Subject
from shark_tk.compiler.dump import identifier
from shark_tk.gen.export.exporting import exported
from shark_tk.gen.export.files import write_file
from shark_tk.gen.export.portability import portable
from shark_tk.targets import find_target


def build(options: argparse.Namespace) -> str:
    """Nothing is written until all of it has been made."""
    subject = Subject(options, portable(find_target(options.target)))
    with subject.explaining():
        vmfb = exported(subject.kernel, subject.target, subject.choices, subject.sizes)
    case = None if options.test_case is None else TestCase(subject)
    folder = Path(options.test_case or "")
    output = Path(options.output or folder / f"{identifier(subject.name)}.vmfb")
    if case:
        folder.mkdir(parents=True, exist_ok=True)
    write_file(output, vmfb)
    lines = [f"Wrote {output}, for {subject.target.name}."]
    if case:
        for name, content in case.files.items():
            write_file(folder / name, content)
        script = folder / "run.sh"
        script.chmod(script.stat().st_mode | stat.S_IXUSR)
        lines.append(f"Wrote a test case to {folder}. Check it with its run.sh, or with:")
        lines.append(case.command(output.absolute(), folder.absolute()))
    return "\n".join(lines)
