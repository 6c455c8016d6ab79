"""Arrays that lie flush against a page that cannot be touched."""

import ctypes
import mmap

import numpy as np

_GUARD_BYTES = 256 * mmap.PAGESIZE
_FILLER = 0xA5
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Guarded:
    """A copy of an array. The slack at its other end is filled, to show a stray write."""

    def __init__(self, source, *, at_end):
        room = -(-source.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD_BYTES), np.uint8)
        for start in (0, _GUARD_BYTES + room):
            if _mprotect(whole.ctypes.data + start, _GUARD_BYTES, 0):
                raise OSError(ctypes.get_errno(), "mprotect failed")
        inside, slack = whole[_GUARD_BYTES : _GUARD_BYTES + room], room - source.nbytes
        inside[:] = _FILLER
        self._slack = inside[:slack] if at_end else inside[source.nbytes :]
        data = inside[slack:] if at_end else inside[: source.nbytes]
        self.array = data.view(source.dtype).reshape(source.shape)
        self.array[...] = source

    def is_intact(self):
        return bool((self._slack == _FILLER).all())
