"""The call into IREE's compiler.

It runs as a child process, which can be timed out, and whose crash is only an error.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from shark_tk import limits
from shark_tk.compiler.dump import Dump
from shark_tk.errors import CompileError, LimitError

# These only save time: we use no micro-kernels, and nothing reads the debug information.
_LEAN_FLAGS = (
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-link-ukernel-bitcode=false",
    "--iree-llvmcpu-enable-ukernels=none",
    "--iree-vm-bytecode-module-strip-source-map",
)
_KEPT = "intermediates", "binaries"
_DUMPED = {
    "*.optimized.ll": "llvm.ll",
    "*.s": "assembly.s",
    "*.ptx": "assembly.ptx",
    "*.rocmasm": "assembly.s",
    "*.spirv.mlir": "spirv.mlir",
    "*.metal": "source.metal",
}


def compile_module(name: str, module: bytes, flags: Sequence[str], dump: Dump) -> bytes:
    """From MLIR to a `.vmfb`."""
    with tempfile.TemporaryDirectory(prefix="shark_tk-") as folder:
        source = Path(folder, "module.mlir")
        command = [str(_executable()), str(source), *flags, *_LEAN_FLAGS]
        if dump.is_on:
            command += [f"--iree-hal-dump-executable-{x}-to={folder}" for x in _KEPT]
        else:
            command.append("--verify=false")  # a quarter of the time, and the input is verified
        try:
            # Not through a pipe, which a fork on another thread would hold open for ever.
            source.write_bytes(module)
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=limits.COMPILE_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise LimitError(
                f"compiling `{name}` exceeded the limit of {limits.COMPILE_SECONDS} seconds. Turn "
                "long unrolled Python loops into real ones with tkl.range."
            ) from None
        except OSError as error:
            raise CompileError(f"cannot run IREE's compiler: {error}") from error
        for pattern, stage in _DUMPED.items():
            for path in Path(folder).glob(pattern):
                dump.write(stage, path.read_text)
    if done.returncode:
        raise compiler_fault(name, done.stderr.decode(errors="replace"), dump)
    return done.stdout


def compiler_fault(name: str, diagnostics: str, dump: Dump) -> CompileError:
    dump.write("diagnostics.txt", lambda: diagnostics)
    return CompileError(
        f"IREE could not compile `{name}`. This is a fault in shark_tk, not in the kernel. Please "
        "report it, with the files that a run with SHARK_TK_DUMP_DIR set writes."
    )


def version() -> str:
    """Read from the file, because importing the package, or even `importlib.metadata`, is slow."""
    return _installed("version.py").read_text("utf-8")


def _executable() -> Path:
    """The native binary. The `iree-compile` on PATH is a script that is slow to start."""
    return _installed("_mlir_libs", "iree-compile.exe" if os.name == "nt" else "iree-compile")


def _installed(*parts: str) -> Path:
    spec = importlib.util.find_spec("iree.compiler")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        if (path := Path(folder, *parts)).exists():
            return path
    raise CompileError("IREE's compiler is missing. Install iree-base-compiler.")
