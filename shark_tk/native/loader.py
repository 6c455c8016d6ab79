"""Loads a library that IREE has compiled, with the system's dynamic linker."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import secrets
import struct
import sys
import weakref

from shark_tk.native import abi

_ELF_HEADER = struct.Struct("<4s36xQ10xHH")


def is_supported() -> bool:
    """Whether abi.py describes this system. A free-threaded CPython has larger object headers."""
    is_linux = sys.platform == "linux" and platform.machine() == "x86_64"
    is_cpython = sys.implementation.name == "cpython"
    return is_linux and is_cpython and object.__basicsize__ == ctypes.sizeof(abi.PyObject)


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def is_whole(elf: bytes) -> bool:
    """`dlopen` crashes on a truncated file. A whole one ends with its section headers."""
    if len(elf) < _ELF_HEADER.size:
        return False
    magic, offset, size, count = _ELF_HEADER.unpack_from(elf)
    return bool(magic == b"\x7fELF" and offset + size * count <= len(elf))


class Library:
    """A library with one export, which stays loaded for as long as this object lives.

    Raises OSError if it cannot be loaded.
    """

    def __init__(self, elf: bytes) -> None:
        # Python's own `memfd_create` is missing from builds for an older C library.
        descriptor = libc().syscall(abi.SYS_MEMFD_CREATE, b"shark_tk", abi.MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "cannot make a file in memory")
        with open(descriptor, "wb") as file:
            file.write(elf)
            file.flush()
            loaded = ctypes.CDLL(_unused_path(descriptor), os.RTLD_NOW | os.RTLD_LOCAL)
        unload = weakref.finalize(self, libc().dlclose, ctypes.c_void_p(loaded._handle))
        unload.atexit = False  # a daemon thread may still be running it
        query = loaded.iree_hal_executable_library_query
        query.restype = ctypes.POINTER(abi.ExecutableLibrary)
        if not (found := query(abi.LIBRARY_VERSION, None)):
            raise OSError("the library is for another version of IREE")
        self.function: int = found[0].exports[0]
        self.scratch_bytes: int = found[0].attributes[0].local_memory_pages * abi.LOCAL_MEMORY_PAGE


def _unused_path(descriptor: int) -> str:
    """`dlopen` takes a path that it has seen for the same library, so each is spelled anew.

    A counter would not do, since it starts again if the package is imported again.
    """
    steps = "".join("./" if bit == "1" else "/" for bit in f"{secrets.randbits(64):b}")
    return f"/proc/self/fd/{steps}{descriptor}"
