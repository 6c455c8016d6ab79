"""The device `toy`: a whole back end for shark_tk."""

import ctypes
from typing import Any

import iree.runtime as rt

import shark_tk as tk

EXT_DEV = 12  # DLPack's type for hardware that has no code of its own


class Toy(tk.Backend):
    protocol = 1  # a literal, so that a later shark_tk can tell what this was written for
    kind = "toy"
    driver = "local-sync"  # each device that this IREE driver lists becomes toy:0, toy:1, ...
    dlpack_types = (EXT_DEV,)

    def target(self, device: Any) -> str:
        """Which code generator suits the device. `compile_flags` can adjust what IREE is told."""
        return "cpu"

    def properties(self, device: Any) -> dict[str, Any]:
        """Ask your own library here. Leave out what it cannot say."""
        return {
            "device_name": f"Toy on {self.driver} ({device.name})",
            "multi_processor_count": 1,  # local-sync runs a launch on the calling thread
        }

    def import_memory(self, hal: Any, address: int, size: int) -> Any:
        """Lets a kernel work on another library's ExtDev array, with no copy.

        A toy's pointers are the host's. The default suits a driver that imports device pointers.
        """
        memory = (ctypes.c_char * size).from_address(address)
        return hal.allocator.import_host_allocation(
            memory, int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
        )
