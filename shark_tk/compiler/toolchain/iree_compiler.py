"""Runs IREE's compiler, and turns its failures into errors that a user can act on.

The compiler is a child process, so that it can be timed out and its crash is only an error. It runs
under supervisor.py, so that no process or file outlives it or its caller.
"""

from __future__ import annotations

import contextlib
import fnmatch
import importlib.util
import marshal
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from shark_tk import limits
from shark_tk.compiler.dump import Dump
from shark_tk.compiler.toolchain import supervisor
from shark_tk.compiler.toolchain.concurrency import on_cancel
from shark_tk.errors import CompileError, LimitError

LIBRARY_FLAG = "--compile-mode=hal-executable"
# These flags only save time: we use none of IREE's micro-kernels, and no debug information.
_LEAN_FLAGS = (
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-link-ukernel-bitcode=false",
    "--iree-llvmcpu-enable-ukernels=none",
    "--iree-vm-bytecode-module-strip-source-map",
)
# The files that IREE writes when asked, and the name of each in a dump.
_DUMPED = {
    "*.optimized.ll": "llvm.ll",
    "*.s": "assembly.s",
    "*.ptx": "assembly.ptx",
    "*.rocmasm": "assembly.s",
    "*.spirv.mlir": "spirv.mlir",
    "*.metal": "source.metal",
}
# PTX is a C string. An ELF file gives its own size, so what follows it does no harm.
_DEVICE_CODE = (
    (rb"(?s)\x7fELF.*", rb"\0([^\0]+)\.kd\0"),
    (rb"(?m)^\.version [^\0]*", rb"(?m)^\.visible \.entry ([^(\s]+)"),
)
_SOURCE = "module.mlir"
_LINKER_VARIABLE = "IREE_LLVM_EMBEDDED_LINKER_PATH"
# What the compiler says when the machine is at fault, and what we then tell the user.
_SHORTAGES = {
    "there is too little memory": (
        "out of memory|bad_alloc|MemoryError|failed to map segment|[Cc]annot allocate|"
        "Resource temporarily unavailable|pthread_create failed"
    ),
    "the folder for temporary files is full": "No space left|quota exceeded|File too large",
}
# A shell reports a linker's signal as 128 more than its number, and `system` shifts that.
_LINKER_STATUS = re.compile(r"Linking failed.* exit code (\d+)")
_CRASHES = "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP"
# These options keep the site packages, and this folder, off the supervisor's path.
_SUPERVISOR = "-S", "-P", supervisor.__file__


def load_bindings() -> None:
    """Imports MLIR's Python bindings, with a clear error if they cannot be had."""
    _installed("ir.py")
    try:
        importlib.import_module("iree.compiler.ir")
    except (ImportError, MemoryError, OSError) as error:
        cause = _shortage(repr(error)) or "its installation may be damaged"
        raise CompileError(f"cannot load IREE's compiler: {cause} ({error!r})") from error


def compile_module(name: str, module: bytes, flags: Sequence[str], dump: Dump) -> bytes:
    """Compiles MLIR to a `.vmfb`, or with `LIBRARY_FLAG` to the device's executable alone.

    `name` is the kernel's, for messages.
    """
    return _compile(name, module, flags, dump, "stdout")


def device_code_in(name: str, executable: bytes) -> tuple[bytes, str]:
    """The image and its entry point's name, in what `LIBRARY_FLAG` gives for CUDA or HIP."""
    for image, entry in _DEVICE_CODE:
        if (found := re.search(image, executable)) and (named := re.search(entry, found[0])):
            return found[0], named[1].decode()
    raise damaged_module(name)


def damaged_module(name: str) -> CompileError:
    return CompileError(f"IREE's compiler gave a damaged module for `{name}`")


def compile_llvm_dialect(name: str, module: bytes, dump: Dump) -> bytes:
    """Compiles an executable that is lowered already to an ELF library.

    It must start after IREE's own lowering, which refuses indirect calls.
    """
    flags = "--compile-from=executable-targets", "--compile-to=hal"
    return _compile(
        name, module, [*flags, "--iree-hal-dump-executable-binaries-to=."], dump, "*.so"
    )


def _compile(name: str, module: bytes, flags: Sequence[str], dump: Dump, output: str) -> bytes:
    """`output` is the pattern of the file to return."""
    command = [str(_executable()), _SOURCE, *flags, *_LEAN_FLAGS]
    if dump.is_on:
        command += [f"--iree-hal-dump-executable-{x}-to=." for x in ("intermediates", "binaries")]
    else:
        command.append("--verify=false")  # saves a quarter of the time, and we verified the input
    run = _run_supervised if _has_interpreter() else _run_unsupervised
    try:
        status, files = run(command, _environment(), {_SOURCE: module}, limits.COMPILE_SECONDS)
    except OSError as error:
        cause = _shortage(str(error)) or error
        raise CompileError(f"cannot run IREE's compiler on `{name}`: {cause}") from error
    if status is None:
        raise LimitError(
            f"compiling `{name}` exceeded the limit of {limits.COMPILE_SECONDS} seconds. Turn "
            "long unrolled Python loops into real ones with tkl.range."
        )
    for pattern, stage in _DUMPED.items():
        for file in fnmatch.filter(sorted(files), pattern):
            dump.write(stage, files[file].decode)
    content = next((files[x] for x in fnmatch.filter(files, output)), b"")
    if status or not content:
        raise _failure(name, status, files["stderr"].decode(errors="replace"), dump)
    return content


class _Outcome(NamedTuple):
    status: int | None  # negative for a signal, and None if the time ran out
    files: dict[str, bytes]  # what the command wrote, with "stdout" and "stderr"


def _run_supervised(
    command: list[str], variables: dict[str, str], files: dict[str, bytes], seconds: float
) -> _Outcome:
    """Runs a command in a new folder that holds `files`. Raises OSError if it cannot start."""
    folder = os.path.join(tempfile.gettempdir(), f"shark_tk-{os.urandom(8).hex()}")
    request = os.getpid(), folder, command, variables, files, seconds
    pipe = subprocess.PIPE
    # In a session of its own, the supervisor survives a signal to our whole process group.
    with subprocess.Popen(
        [sys.executable, *_SUPERVISOR], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        requests, replies, errors = process.stdin, process.stdout, process.stderr
        assert requests and replies and errors
        try:
            marshal.dump(request, requests)
            requests.flush()
            with on_cancel(lambda: _ask_to_stop(requests)):
                return _Outcome(*marshal.load(replies))
        except (EOFError, BrokenPipeError):  # the supervisor itself has died
            _kill_group(process.pid)
            complaint = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            shutil.rmtree(folder, ignore_errors=True)
            if complaint:
                raise OSError(complaint) from None
            if status := process.wait():
                return _Outcome(status, {"stdout": b"", "stderr": b""})
            raise OSError("its process was killed") from None  # SIGCHLD is ignored, so no status
        finally:
            with contextlib.suppress(OSError):  # a request that was never read cannot be flushed
                requests.close()


def _has_interpreter() -> bool:
    """In a frozen or embedded application, `sys.executable` is the application itself, or empty."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False) and os.path.isfile(supervisor.__file__)


def _run_unsupervised(
    command: list[str], variables: dict[str, str], files: dict[str, bytes], seconds: float
) -> _Outcome:
    """Does the same where no Python can be started to run the supervisor."""
    with tempfile.TemporaryDirectory(prefix="shark_tk-", ignore_cleanup_errors=True) as folder:
        with supervisor.start(command, folder, variables, files) as process:
            try:
                with on_cancel(process.kill):
                    status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                process.kill()
        return _Outcome(status, supervisor.read_all(folder, skipped=set(files)))


def _ask_to_stop(requests: IO[bytes]) -> None:
    """Closing the pipe is not enough, since a fork on another thread may hold it open."""
    with contextlib.suppress(OSError, ValueError):  # the supervisor has ended already
        requests.write(b"\n")
        requests.flush()


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def _environment() -> dict[str, str]:
    """IREE runs its linker through a shell, and quotes neither its path nor its files'."""
    variables = {"TMPDIR": os.curdir}
    if os.name != "nt":
        linker = shlex.quote(str(_executable().with_name("iree-lld")))
        variables[_LINKER_VARIABLE] = os.environ.get(_LINKER_VARIABLE) or linker
    return variables


def _failure(name: str, status: int, diagnostics: str, dump: Dump) -> CompileError:
    fault = compiler_fault(name, diagnostics, dump)
    if shortage := _shortage(diagnostics):
        return CompileError(f"IREE could not compile `{name}`, because {shortage}")
    tool, number = "compiler", -status
    if linker := _LINKER_STATUS.search(diagnostics):
        tool, number = "linker", int(linker[1]) & 127 or (int(linker[1]) >> 8) - 128
    if number <= 0:
        return fault
    killer = next((x.name for x in signal.Signals if x == number), f"signal {number}")
    killed = f"IREE's {tool} was killed by {killer} while compiling `{name}`."
    if killer in _CRASHES:
        return CompileError(
            f"{killed} Unless memory is short or the signal was sent to it, please report this, "
            "with the files that a run with SHARK_TK_DUMP_DIR set writes."
        )
    advice = " The system does that when memory runs out." if killer == "SIGKILL" else ""
    return CompileError(f"{killed}{advice} The next launch tries again.")


def _shortage(diagnostics: str) -> str | None:
    return next((x for x, words in _SHORTAGES.items() if re.search(words, diagnostics)), None)


def compiler_fault(name: str, diagnostics: str, dump: Dump) -> CompileError:
    dump.write("diagnostics.txt", lambda: diagnostics)
    return CompileError(
        f"IREE could not compile `{name}`. This is a fault in shark_tk, not in the kernel. Please "
        "report it, with the files that a run with SHARK_TK_DUMP_DIR set writes."
    )


def version() -> str:
    """The text of IREE's version file. Importing IREE, or even `importlib.metadata`, is slow."""
    return _installed("version.py").read_text("utf-8")


def _executable() -> Path:
    """The native binary. The `iree-compile` on PATH is a script that is slow to start."""
    return _installed("_mlir_libs", "iree-compile.exe" if os.name == "nt" else "iree-compile")


def _installed(*parts: str) -> Path:
    spec = importlib.util.find_spec("iree.compiler")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        if (path := Path(folder, *parts)).exists():
            return path.absolute()
    raise CompileError("IREE's compiler is missing. Install iree-base-compiler.")
