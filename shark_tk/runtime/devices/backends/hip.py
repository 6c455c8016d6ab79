"""AMD's GPUs, through ROCm."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shark_tk.runtime.devices.backends.protocol import DriverDevice
from shark_tk.runtime.devices.backends.vendor import (
    DriverFunctions,
    VendorBackend,
    common_properties,
    handle_of,
    number,
)
from shark_tk.runtime.dlpack import DeviceType


class Hip(VendorBackend):
    protocol = 1
    kind = driver = "hip"
    dlpack_types = (DeviceType.ROCM,)
    host_dlpack_types = (DeviceType.ROCMHost,)
    library_names: tuple[str, ...] = (
        ("amdhip64.dll", "amdhip64_7.dll", "amdhip64_6.dll")
        if sys.platform == "win32"
        else ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
    )
    functions = DriverFunctions(
        "hipGetDevice",
        "hipSetDevice",
        "hipModuleLoadDataEx",
        "hipModuleGetFunction",
        "hipModuleLaunchKernel",
        "hipStreamQuery",
        "hipStreamSynchronize",
        "hipDeviceSynchronize",
    )

    def _prepare_driver(self) -> None:
        from iree.runtime import flags

        # IREE's own variable may name a folder or a file, and then we must use the same copy.
        if chosen := os.environ.get("IREE_HIP_DYLIB_PATH"):
            is_file, name = chosen.startswith("file:"), self.library_names[0]
            path = chosen.removeprefix("file:") if is_file else os.path.join(chosen, name)
            self.library_names = (path,)
        flags.parse_flags(f"--hip_dylib_path=file:{self.library._name}")

    def target(self, device: DriverDevice) -> str:
        architecture = device.reading("gpu-arch-name") or ""  # such as gfx942:sramecc+:xnack-
        return f"hip:{architecture.partition(':')[0]}"

    def properties(self, device: DriverDevice) -> Mapping[str, Any]:
        return {
            **common_properties(device),
            **self.memory("hipMemGetInfo", device),
            "max_shared_memory_per_block": number(device, "block-max-shared-memory", 1024),
            "max_clock_rate": number(device, "gpu-compute-max-clock-rate", 1000),
            "multi_processor_count": number(device, "gpu-compute-unit-count"),
            "api_version": _version(self.integer("hipRuntimeGetVersion")),
            "driver_version": _version(self.integer("hipDriverGetVersion")),
        }

    def error_name(self, status: int) -> str:
        self.library.hipGetErrorName.restype = ctypes.c_char_p
        return str((self.library.hipGetErrorName(status) or b"").decode())

    def current_value(self, device: DriverDevice) -> int:
        return handle_of(device)

    @contextlib.contextmanager
    def activated(self, device: DriverDevice) -> Iterator[None]:
        previous = self.integer("hipGetDevice")
        self.call("hipSetDevice", handle_of(device))
        try:
            yield
        finally:
            self.call("hipSetDevice", previous)


def _version(packed: int) -> str:
    return f"{packed // 10_000_000}.{packed // 100_000 % 100}.{packed % 100_000}"
