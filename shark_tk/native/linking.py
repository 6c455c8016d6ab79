"""Compiles the launcher, or finds it in the disk cache, and links it into this process."""

from __future__ import annotations

import ctypes
import hashlib
import os
from pathlib import Path
from typing import Any

from shark_tk.compiler.dump import Dump
from shark_tk.compiler.pipeline import compiler_identity
from shark_tk.compiler.toolchain import iree_compiler
from shark_tk.native import scheduler
from shark_tk.native.language import EXPORTS, IMPORTS, Extern
from shark_tk.native.loader import Library, is_whole, libc
from shark_tk.runtime import cache
from shark_tk.runtime.devices import threads

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_OPENMP_FUNCTIONS = (
    "GOMP_parallel",
    "omp_get_thread_num",
    "omp_get_num_threads",
    "omp_get_max_threads",
)


def _cache_key() -> str:
    return f"launcher-{hashlib.sha256(compiler_identity().encode()).hexdigest()}"


def cached_launcher() -> bytes | None:
    elf = cache.read(_cache_key())
    return elf if elf and is_whole(elf) else None


def compile_launcher(name: str) -> bytes:
    """`name` is that of the kernel that needs it, for messages."""
    from shark_tk.native.translate import translate_launcher

    module, dump = translate_launcher().encode(), Dump(name, "launcher", is_wanted=False)
    elf = iree_compiler.compile_llvm_dialect(name, module, dump)
    cache.write(_cache_key(), elf)
    return elf


def link(elf: bytes) -> dict[str, int]:
    """The address of each function. Raises OSError if the launcher cannot be loaded here."""
    library, key = Library(elf), ctypes.c_uint()
    try:
        imports = _words([_address(IMPORTS[name]) for name in sorted(IMPORTS)])
    except AttributeError as error:  # an application that embeds Python may hide its symbols
        raise OSError(str(error)) from None
    if failure := libc().pthread_key_create(ctypes.byref(key), libc().free):
        raise OSError(failure, os.strerror(failure))
    exports = _words([0] * len(EXPORTS))
    ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(library.function)(imports, exports, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, imports)))  # workers outlive Python
    scheduler.settings.scratch_key, scheduler.settings.worker_name = key.value, b"shark_tk-worker"
    threads.observe(_set_limit)
    return dict(zip(sorted(EXPORTS), exports, strict=True))


def use_openmp(path: str) -> None:
    """Shares launches with the OpenMP runtime that a loaded library uses, if it has one.

    GNU's runtime hangs in a forked child, whose team has lost its threads.
    """
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        functions = [address_of(library[name]) for name in _OPENMP_FUNCTIONS]
    except (OSError, AttributeError):
        return
    if not int(flags) & _FORKED_WITHOUT_EXEC:
        openmp = scheduler.settings.openmp
        # Launches on other threads look at `parallel`, so it is set last.
        parallel, openmp.thread_number, openmp.team_size, openmp.max_threads = functions
        openmp.parallel = parallel


def _words(values: list[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _address(imported: Any) -> int:
    if isinstance(imported, Extern):
        return address_of(libc()[imported.name])
    return ctypes.addressof(imported)


def address_of(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _set_limit(count: int, is_chosen: bool) -> None:
    scheduler.settings.limit, scheduler.settings.is_chosen = count, is_chosen


def _forget_threads() -> None:
    ctypes.memset(ctypes.addressof(scheduler.pool), 0, ctypes.sizeof(scheduler.pool))
    scheduler.settings.openmp.parallel = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
