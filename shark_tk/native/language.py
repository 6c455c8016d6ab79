"""The subset of Python that native code is written in. translate.py turns it into MLIR.

A function under `@native` never runs as Python. Every value in it is one 64-bit word: an integer,
an address, or the address of a `Struct`, whose fields it reads and writes as ctypes would. A Python
object is its address. There are `if`, `while` and `for` over `range`, and no exceptions. A global
must be an integer or something declared here. `//` and `%` truncate, as in C.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

Word = Annotated[int, ctypes.c_int64]
Int32 = Annotated[int, ctypes.c_int32]
Words = Annotated[Any, ctypes.POINTER(ctypes.c_int64)]
Object = Annotated[Any, ctypes.py_object]  # the struct keeps it alive

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Struct = TypeVar("_Struct", bound="Struct")


class Struct(ctypes.Structure):
    """A C struct. Under `@struct`, a subclass declares its fields as a dataclass does."""


def struct(cls: type[_Struct]) -> type[_Struct]:
    """Each field's annotation is a `Struct`, or `Annotated` with a type of ctypes."""
    cls._fields_ = [(name, ctype_of(x)) for name, x in cls.__annotations__.items()]
    return cls


def ctype_of(annotation: Any) -> Any:
    return (get_args(annotation) or [annotation])[-1]


class _NativeOnly:
    def __call__(self, *operands: Any) -> int:
        raise TypeError(f"only native code can call {self}")


@dataclass(frozen=True)
class Extern(_NativeOnly):
    """A C function of CPython or the C library. Its arguments are words. A double is its bits."""

    name: str
    returns: Any


@dataclass(frozen=True)
class Intrinsic(_NativeOnly):
    """Lines of MLIR. `$0` is the first operand, `$r` the result, and `$r.x` a temporary."""

    template: str


FUNCTIONS: dict[str, Callable[..., Any]] = {}
EXPORTS: set[str] = set()  # the functions that Python calls
IMPORTS: dict[str, Extern | Struct] = {}


def native(function: _Function) -> _Function:
    FUNCTIONS[function.__name__] = function
    return function


def exported(function: _Function) -> _Function:
    EXPORTS.add(function.__name__)
    return native(function)


def extern(name: str, returns: Any = ctypes.c_int64) -> Extern:
    IMPORTS[name] = declared = Extern(name, returns)
    return declared


def shared(cls: type[_Struct]) -> _Struct:
    """The one instance of a struct. It is never freed, since threads outlive the interpreter."""
    instance = IMPORTS[cls.__name__] = cls()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    return instance


def on_stack(cls: type[_Struct]) -> _Struct:
    """A struct that lasts until the function returns. Its fields start undefined."""
    raise TypeError("only native code has a stack")


# `address(x.field)` is the address of a field or an item.
address = _NativeOnly()
# `call(function, ...)` calls an address, and gives a C `int`.
call = _NativeOnly()


def _on_memory(template: str) -> Intrinsic:
    return Intrinsic(f"$r.p = llvm.inttoptr $0 : i64 to !llvm.ptr\n{template}")


atomic_load = _on_memory("$r = llvm.load $r.p atomic seq_cst <alignment = 8> : !llvm.ptr -> i64")
exchange = _on_memory("$r = llvm.atomicrmw xchg $r.p, $1 seq_cst : !llvm.ptr, i64")
atomic_add = _on_memory("$r = llvm.atomicrmw add $r.p, $1 seq_cst : !llvm.ptr, i64")
increment_int32 = _on_memory("""
    $r.one = llvm.mlir.constant(1 : i32) : i32
    $r.old = llvm.atomicrmw add $r.p, $r.one seq_cst : !llvm.ptr, i32
""")
prefetch = _on_memory("""
    "llvm.intr.prefetch"($r.p) <{rw = 0 : i32, hint = 3 : i32, cache = 1 : i32}> : (!llvm.ptr) -> ()
""")
# `compare_exchange(address, expected, new)` says whether it stored.
compare_exchange = _on_memory("""
    $r.both = llvm.cmpxchg $r.p, $1, $2 seq_cst seq_cst : !llvm.ptr, i64
    $r.stored = llvm.extractvalue $r.both[1] : !llvm.struct<(i64, i1)>
    $r = llvm.zext $r.stored : i1 to i64
""")
# The bits of an f64, rounded to those of an f32.
round_to_f32 = Intrinsic("""
    $r.wide = llvm.bitcast $0 : i64 to f64
    $r.narrow = llvm.fptrunc $r.wide : f64 to f32
    $r.bits = llvm.bitcast $r.narrow : f32 to i32
    $r = llvm.zext $r.bits : i32 to i64
""")
# The time-stamp counter, which counts two to four ticks in a nanosecond.
ticks = Intrinsic('$r = llvm.call_intrinsic "llvm.readcyclecounter"() : () -> i64')
pause = Intrinsic('llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()')
# These copy MXCSR, the floating-point mode, to and from an address.
save_float_mode = _on_memory('llvm.call_intrinsic "llvm.x86.sse.stmxcsr"($r.p) : (!llvm.ptr) -> ()')
load_float_mode = _on_memory('llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"($r.p) : (!llvm.ptr) -> ()')
