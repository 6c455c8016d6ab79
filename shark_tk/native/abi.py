"""The structs and functions of other projects that native code uses, on x86-64 Linux.

A struct stops at the last field that we read.
"""

import ctypes
from typing import Annotated, Any

from shark_tk.native.language import Int32, Struct, Word, Words, extern, struct

_INT, _DOUBLE = ctypes.c_int32, ctypes.c_double

# CPython. Every function is in its stable ABI.


@struct
class PyObject(Struct):
    references: Word
    type: Word


@struct
class PyMethodDef(Struct):
    name: Annotated[bytes, ctypes.c_char_p]
    function: Word
    flags: Int32
    doc: Word


METH_FASTCALL = 0x80

incref, decref = extern("Py_IncRef"), extern("Py_DecRef")
release_gil, acquire_gil = extern("PyEval_SaveThread"), extern("PyEval_RestoreThread")
pending_error, clear_error = extern("PyErr_Occurred"), extern("PyErr_Clear")
error_matches = extern("PyErr_ExceptionMatches", _INT)
call_object, get_attribute = extern("PyObject_CallObject"), extern("PyObject_GetAttr")
call_with_array = extern("PyObject_Vectorcall")
context_value = extern("PyContextVar_Get", _INT)
new_bytes = extern("PyBytes_FromStringAndSize")
bytes_data, bytes_size = extern("PyBytes_AsString"), extern("PyBytes_Size")
list_item, set_list_item = extern("PyList_GetItem"), extern("PyList_SetItem", _INT)
dict_item, dict_size = extern("PyDict_GetItemWithError"), extern("PyDict_Size")
new_tuple, tuple_size = extern("PyTuple_New"), extern("PyTuple_Size")
tuple_item, set_tuple_item = extern("PyTuple_GetItem"), extern("PyTuple_SetItem", _INT)
set_contains = extern("PySet_Contains", _INT)
as_integer, as_double = extern("PyLong_AsLong"), extern("PyFloat_AsDouble", _DOUBLE)

# NumPy


@struct
class NumpyDescr(Struct):
    header: PyObject
    scalar_type: Word
    identity: Word  # its kind, character, byte order and number


@struct
class NumpyArray(Struct):
    header: PyObject
    data: Word
    rank: Int32
    shape: Words
    strides: Words
    base: Word
    descr: Annotated[Any, ctypes.POINTER(NumpyDescr)]
    flags: Int32


# IREE: iree/hal/local/executable_library.h

LIBRARY_VERSION = 6
LOCAL_MEMORY_PAGE = 4096


@struct
class DispatchAttributes(Struct):
    flags: Word
    local_memory_pages: Annotated[int, ctypes.c_uint16]


@struct
class ExecutableLibrary(Struct):
    header: Word
    import_count: Int32
    import_names: Word
    export_count: Int32
    exports: Words
    attributes: Annotated[Any, ctypes.POINTER(DispatchAttributes)]


@struct
class DispatchState(Struct):
    sizes: Annotated[Any, ctypes.c_int32 * 3]
    count_x: Int32
    count_y: Int32
    other_counts: Int32
    constants: Word
    bindings: Word
    binding_lengths: Word


@struct
class WorkgroupState(Struct):
    id_x: Int32
    id_y: Int32
    id_z_and_processor: Word
    local_memory: Word
    local_memory_size: Int32


# The C library, and Linux

SYS_FUTEX, SYS_MEMFD_CREATE = 202, 319
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # both private to the process
PR_SET_NAME, MFD_CLOEXEC = 15, 1

syscall, prctl = extern("syscall"), extern("prctl", _INT)
aligned_alloc, free = extern("aligned_alloc"), extern("free")
memcmp, memcpy = extern("memcmp", _INT), extern("memcpy")
start_thread, yield_cpu = extern("pthread_create", _INT), extern("sched_yield", _INT)
get_thread_local = extern("pthread_getspecific")
set_thread_local = extern("pthread_setspecific", _INT)
get_affinity = extern("sched_getaffinity", _INT)
set_thread_affinity = extern("pthread_setaffinity_np", _INT)
count_cpus = extern("__sched_cpucount", _INT)
