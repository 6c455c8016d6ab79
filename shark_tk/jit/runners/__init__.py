"""The ways to run a checked launch, and the choice among the compiled ones."""

from shark_tk.jit.runners.base import CompiledRunner
from shark_tk.jit.runners.cpu import CpuRunner, NativeRunner
from shark_tk.jit.runners.devices import CudaRunner, DeviceRunner
from shark_tk.jit.spec import LaunchSpec
from shark_tk.native import launches
from shark_tk.runtime.devices.backends.cuda import Cuda
from shark_tk.runtime.devices.device import CPU


def compiled_runner(spec: LaunchSpec, *, on_vm: bool = False) -> CompiledRunner:
    may_skip_vm = not on_vm and spec.definition.can_compile
    if spec.device is CPU:
        return NativeRunner(spec) if may_skip_vm and launches.is_enabled() else CpuRunner(spec)
    assert spec.device
    is_cuda = isinstance(spec.device._backend, Cuda) and spec.target.kind == "cuda"
    return CudaRunner(spec) if may_skip_vm and is_cuda else DeviceRunner(spec)
