"""DLPack capsules built and read by hand, from the layout in dlpack.h."""

import ctypes
import struct

_new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TENSOR, _HEADER = "PiiiBBHPPQ", "IIPPQ"
_NAMES = b"dltensor", b"dltensor_versioned"
F32 = 2, 32, 1


class Producer:
    """Offers a NumPy array's memory, described as the test likes. With no version it is legacy."""

    def __init__(
        self,
        memory,
        shape=None,
        *,
        strides=None,
        offset=0,
        dtype=F32,
        device=1,
        capsule_device=None,
        version=(1, 1),
        flags=0,
    ):
        shape = memory.shape if shape is None else shape
        self.memory, self.device, self.version = memory, device, version
        self.capsules, self.deleted = [], 0
        self._shape = (ctypes.c_int64 * len(shape))(*shape)
        self._strides = strides and (ctypes.c_int64 * len(shape))(*strides)
        self._deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._delete)
        deleter = ctypes.cast(self._deleter, ctypes.c_void_p).value
        dims = ctypes.addressof(self._shape), ctypes.addressof(self._strides) if strides else 0
        where = memory.ctypes.data, capsule_device or device, 0
        tensor = struct.pack(_TENSOR, *where, len(shape), *dtype, *dims, offset)
        if version:
            managed = struct.pack(_HEADER, *version, 0, deleter, flags) + tensor
        else:
            managed = tensor + struct.pack("PP", 0, deleter)
        self._managed = ctypes.create_string_buffer(managed)
        _ALL.append(self)  # a consumer may call the deleter at any time

    def _delete(self, _):
        self.deleted += 1

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **options):
        if options and not self.version:
            raise TypeError("unexpected keyword argument")
        self.capsules.append(_new(self._managed, _NAMES[bool(self.version)], None))
        return self.capsules[-1]


_ALL = []


def read(capsule):
    """The fields of a versioned capsule."""
    content = ctypes.string_at(_pointer(capsule, _NAMES[1]), struct.calcsize(_HEADER + _TENSOR))
    names = "major minor context deleter flags data device id ndim code bits lanes"
    return dict(zip(names.split(), struct.unpack(_HEADER + _TENSOR, content), strict=False))
