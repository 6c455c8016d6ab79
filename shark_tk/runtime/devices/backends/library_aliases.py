"""Makes a library answer to a second name on Linux, since IREE asks for only one."""

from __future__ import annotations

import ctypes
import platform
import struct
import tempfile

_MACHINES = {"x86_64": 62, "aarch64": 183}  # ELF's numbers
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_IDENTITY, _SHARED_OBJECT = b"\x7fELF\x02\x01\x01", 3
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _STRINGS, _SYMBOLS, _SONAME = 1, 5, 6, 14
_READ_AND_WRITE, _PAGE, _SYMBOL_BYTES = 6, 1 << 16, 24


def load_alias(alias: str, name: str) -> ctypes.CDLL:
    """Loads an empty library called `alias`. `dlsym` then searches `name`, which it needs."""
    kinds = _LOAD, _DYNAMIC, _STACK
    table = _HEADER.size + len(kinds) * _SEGMENT.size
    symbols = table + 5 * 16
    entries = _SONAME, 1, _NEEDED, len(alias) + 2, _SYMBOLS, symbols
    body = struct.pack("<10Q", *entries, _STRINGS, symbols + _SYMBOL_BYTES, 0, 0)
    body += bytes(_SYMBOL_BYTES) + f"\0{alias}\0{name}\0".encode()
    identity = _IDENTITY, _SHARED_OBJECT, _MACHINES.get(platform.machine(), 0), 1
    header = _HEADER.pack(
        *identity, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, len(kinds), 0, 0, 0
    )
    spans = (0, table + len(body)), (table, symbols - table), (0, 0)
    for kind, (start, size) in zip(kinds, spans, strict=True):
        alignment = _PAGE if kind == _LOAD else 8
        header += _SEGMENT.pack(kind, _READ_AND_WRITE, start, start, start, size, size, alignment)
    with tempfile.NamedTemporaryFile(suffix=alias) as file:
        file.write(header + body)
        file.flush()
        return ctypes.CDLL(file.name)
