"""Runs AMD's code as nearly as is practical: as the optimised LLVM IR that it was made from.

That IR is compiled again, to PTX, with amd.ll's definitions in place of AMD's intrinsics. So the
simulator sees its accesses, barriers and waves of 64 lanes, but not AMD's choice of instructions.
"""

import fnmatch
import functools
import os
import re
import struct
from pathlib import Path

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np

from shark_tk.compiler.toolchain import iree_compiler
from tests.simulator import building

_KEEP = [f"--iree-hal-dump-executable-{x}-to=." for x in ("intermediates", "binaries")]
_DEFINITIONS = Path(__file__).with_name("amd.ll").read_text()
_REWRITES = {
    r"(?m)^(source_filename|target |!|attributes #|@__oclc|declare .*@llvm\.amdgcn).*": "",
    r"(?m)^ *(fence |(tail )?call void (asm|@llvm\.(assume|experimental\.noalias))).*": "",
    r',? ![\w.]+ !\d+| #\d+|,? addrspace\([45]\)| inreg| nofree| syncscope\("[^"]*"\)': "",
    r'(tail )?call [^"\n]* asm [^"]*"", "[^"]*"\((.*)\)': r"freeze \2",
    r"amdgpu_kernel": "ptx_kernel",
    r"@llvm\.amdgcn\.": "@amd.",
}
_DTYPES = {"half": "f2", "bfloat": ml_dtypes.bfloat16, "float": "f4", "double": "f8"}
_LITERAL = r"f0x[0-9A-F]+|[-+](?:inf|qnan)\b|(?<![\w.%])-?\d+\.\d+e[-+]\d+"


def translate_each_build():
    """Leaves the PTX of each build for HIP where the simulator's driver looks for it."""
    folder = building.BUILDS / "amd"  # it outlasts a process, as the cache of kernels does
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["SIMULATED_HIP_CODE"], run = str(folder), iree_compiler._run_supervised

    def run_and_translate(command, *rest):
        if not any("rocm" in flag for flag in command[1:]):
            return run(command, *rest)
        status, files = outcome = run([*command, *_KEEP], *rest)
        sources, images = (sorted(fnmatch.filter(files, x)) for x in ("*.optimized.ll", "*.hsaco"))
        for source, image in zip(sources, images, strict=not status):
            (folder / f"{_checksum(files[image])}.ptx").write_text(_to_ptx(files[source].decode()))
        return outcome

    iree_compiler._run_supervised = run_and_translate


def _checksum(image):
    """Of an ELF file up to its section headers, as `text_of` in native/driver.cc has it."""
    (end,) = struct.unpack_from("Q", image, 40)
    words = struct.unpack_from(f"{-(-end // 8)}Q", image)
    return functools.reduce(lambda total, x: (total * 1099511628211 + x) % 2**64, words, 0)


def _to_ptx(text):
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    module = llvm.parse_assembly(_DEFINITIONS + re.sub(_LITERAL, _older_literal, text))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(module.triple).create_target_machine("sm_90", "+ptx80", opt=1)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
    passes.getModulePassManager().run(module, passes)  # it inlines the definitions
    return machine.emit_assembly(module)


def _older_literal(found):
    """IREE's LLVM writes floats in ways that llvmlite's cannot read."""
    before = found.string[found.string.rfind("\n", 0, found.start()) : found.start()]
    name = re.findall(r"\b(?:half|bfloat|float|double)\b", before)[-1]
    dtype = np.dtype(_DTYPES[name])
    if found[0].startswith("f0x"):
        value = np.array(int(found[0][3:], 16), f"u{dtype.itemsize}").view(dtype)
    else:
        value = np.array(float(found[0].replace("qnan", "nan"))).astype(dtype)
    return f"0x{int(value.astype(np.float64).view(np.uint64)):016X}"
