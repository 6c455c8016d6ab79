"""The ways to run a checked launch, and the choice among the compiled ones."""

from shark_tk.jit.runners.base import CompiledRunner
from shark_tk.jit.runners.cpu import CpuRunner, NativeRunner
from shark_tk.jit.runners.devices import DeviceRunner, VendorRunner
from shark_tk.jit.spec import LaunchSpec
from shark_tk.native import launches
from shark_tk.runtime.devices.backends.vendor import VendorBackend
from shark_tk.runtime.devices.device import CPU


def compiled_runner(spec: LaunchSpec, *, on_vm: bool = False) -> CompiledRunner:
    may_skip_vm = not on_vm and spec.definition.can_compile
    if spec.device is CPU:
        return NativeRunner(spec) if may_skip_vm and launches.is_enabled() else CpuRunner(spec)
    assert spec.device
    backend = spec.device._backend
    is_vendors = isinstance(backend, VendorBackend) and spec.target.kind == backend.kind
    return VendorRunner(spec) if may_skip_vm and is_vendors else DeviceRunner(spec)
