"""What shark_tk asks of a kind of device. Plug-ins and the built-in back ends both subclass it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from shark_tk.runtime import dlpack
from shark_tk.targets import Target

PROTOCOL = 1


class DriverDevice(NamedTuple):
    """A device as IREE's driver lists it."""

    ordinal: int  # its `Device.index`
    id: int
    name: str
    path: str
    description: str  # the text of `dump_device_info`

    def reading(self, label: str) -> str | None:
        """The rest of the description's line that starts with `label:`."""
        match = re.search(rf"^\W*{re.escape(label)}: *(.*)$", self.description, re.MULTILINE)
        return match[1].strip() if match else None


class Backend:
    """A kind of device. A plug-in names its subclass in the entry-point group `shark_tk.backends`.

    A subclass sets the first four attributes and defines `target`. The rest have defaults. Each
    method's `device` describes one device as IREE lists it: see docs/plugins.md.

    Example:
        >>> class Toy(tk.Backend):
        ...     protocol, kind, driver, dlpack_types = 1, "toy", "local-sync", (12,)
        ...
        ...     def target(self, device):
        ...         return "cpu"
    """

    protocol: int  # the version of this protocol that the subclass was written for
    kind: str  # as in `tk.Device(kind)`
    driver: str  # IREE's HAL driver
    dlpack_types: tuple[int, ...]  # DLDeviceTypes that it takes. Its own arrays have the first.

    host_dlpack_types: tuple[int, ...] = ()  # memory that its driver pins, and the CPU can read
    has_addresses = True  # whether its memory has pointers, which other libraries can share
    alignment = 1  # an argument whose address is not a multiple of this is copied
    _is_never_closed = _pools_buffers = False

    def target(self, device: DriverDevice) -> str | Target:
        """The name of the target to compile for `device`, such as "cpu" or "cuda:sm_80"."""
        raise NotImplementedError(f"{type(self).__name__} defines no `target`")

    def compile_flags(self, device: DriverDevice, flags: tuple[str, ...]) -> tuple[str, ...]:
        """The flags of `iree-compile` for `device`, given the target's own `flags`."""
        return flags

    def accepts(self, device: DriverDevice) -> bool:
        """Whether `device`, which the driver lists, is one of this kind."""
        return True

    def properties(self, device: DriverDevice) -> Mapping[str, Any]:
        """The properties of `device`, by their names in `tk.Device`. Those left out are None."""
        return {"device_name": device.name}

    def max_argument_bytes(self, device: DriverDevice) -> int | None:
        """The largest array that a kernel can take on `device`, if less than can be allocated."""
        return None

    def idle_seconds(self, device: DriverDevice) -> float | None:
        """How long `device` may stay open with no array on it, if it is costly to leave open."""
        return None

    def import_memory(self, hal: Any, address: int, size: int) -> Any:
        """A buffer of the `HalDevice` `hal`, over `size` bytes of another library's at `address`.

        The caller keeps that memory alive.
        """
        import iree.runtime as rt

        access = rt.MemoryAccess.ALL | rt.MemoryAccess.UNALIGNED
        with dlpack.lent_bytes(address, size, self.dlpack_types[0]) as capsule:
            return hal.from_dlpack_capsule(capsule, memory_access=int(access)).get_buffer()

    def address_of(self, hal: Any, buffer: Any) -> int:
        """The address of `buffer`, which the `HalDevice` `hal` allocated."""
        import iree.runtime as rt

        view = rt.HalBufferView(buffer, [buffer.byte_length()], rt.HalElementType.UINT_8)
        return dlpack.consume(hal.create_dlpack_capsule(view, self.dlpack_types[0], 0)).address

    def synchronize(self, device: DriverDevice) -> None:
        """Waits for other libraries' work on `device`. It precedes each use of their arrays."""

    def activated(self, device: DriverDevice) -> contextlib.AbstractContextManager[object]:
        """Makes `device` current round each call, if the driver has a current device per thread."""
        return contextlib.nullcontext()

    def _prepare_driver(self) -> None:
        """It precedes the first use of IREE's driver."""

    def _check_for_fault(self, device: DriverDevice) -> None:
        """Raises if a kernel has faulted, after which nothing more runs in this process."""

    def _wait(self, device: DriverDevice, semaphore: Any, value: int, seconds: float) -> None:
        wait_for_semaphore(semaphore, value, seconds)


def wait_for_semaphore(semaphore: Any, value: int, seconds: float) -> None:
    semaphore.wait(value, timeout=None if seconds == math.inf else int(seconds * 1e9))


# For each method whose answer is used, the types that it may have and how to say so.
_RETURN_TYPES: dict[str, tuple[Any, str]] = {
    "target": (str | Target, "the name of a target"),
    "compile_flags": (tuple | list, "a tuple of flags"),
    "max_argument_bytes": (Integral | None, "an int or None"),
    "idle_seconds": (Real | None, "a number or None"),
    "address_of": (Integral, "an int"),
}


def check_answer(method: str, answer: Any) -> Any:
    """Checks what a back end's method returned, so that a plug-in's slip is reported by name."""
    types, expected = _RETURN_TYPES.get(method, (object, ""))
    if not isinstance(answer, types):
        raise TypeError(f"its `{method}` must give {expected}, but gave {answer!r}")
    return answer
