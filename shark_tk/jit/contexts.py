"""Launch contexts, which set constants, and decide where and how the launches in them run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shark_tk import targets
from shark_tk.errors import DeviceError
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit.runners import compiled_runner
from shark_tk.jit.runners.base import CompiledRunner, DryRunner, Runner
from shark_tk.jit.runners.debugger import DebugRunner
from shark_tk.jit.spec import LaunchSpec
from shark_tk.lang.symbols import Expr, as_constants
from shark_tk.runtime.devices.device import (
    CPU,
    Device,
    Placement,
    Stream,
    check_stream,
    devices_of,
    placement,
    what_is_present,
)
from shark_tk.runtime.scopes import ScopedContext, Settings
from shark_tk.targets import Target
from shark_tk.targets.cpu import CpuTarget
from shark_tk.targets.gpu import GpuTarget


class LaunchContext(ScopedContext):
    """Compiles and runs, with constants that override the decorator's, on a device or a stream.

    Contexts nest: the innermost decides how a launch runs, and sees the constants of all. One that
    names no device or stream keeps those that are current.

    Args:
        constants: A value for each of some symbols. `kernel.bind` overrides them.
        device: Where launches run, such as "vulkan". By default, where their arrays are.
        stream: A stream to queue launches on. It also names the device.
        tensor_cores: Whether `tkl.dot` may use a GPU's tensor cores. By default it does on CUDA.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.kernel(1)
        ... def count(y: tkl.OutputBuffer[N, tkl.i64]):
        ...     y[:] = tkl.arange(N)
        >>> with tk.gen.LaunchContext({N: 3}):
        ...     count()
        array([0, 1, 2])
    """

    _tunes = True  # whether an autotuned kernel times its candidates

    def __init__(
        self,
        constants: Mapping[Expr, int] | None = None,
        *,
        device: Device | str | None = None,
        stream: Stream | None = None,
        tensor_cores: bool | None = None,
    ) -> None:
        self._constants = as_constants(constants)
        self._device = None if device is None else Device(device)
        self._stream = None if stream is None else check_stream(stream, self._device)
        self._tensor_cores = None if tensor_cores is None else bool(tensor_cores)

    def _settings(self) -> Settings:
        outer = entered.get()
        constants = outer.constants | self._constants
        tensor_cores = outer.tensor_cores if self._tensor_cores is None else self._tensor_cores
        key = self._mode(), frozenset(constants.items()), tensor_cores
        device = self._stream.device if self._stream else self._named_device()
        state = ContextState(self, constants, tensor_cores, key, _spell(constants))
        settings: Settings = {entered: state}
        # Naming the current device again keeps the current stream. Another device has none.
        if self._stream or (device and device != placement.get().device):
            settings[placement] = Placement(device, self._stream)
        return settings

    def _named_device(self) -> Device | None:
        """The device that this context selects, or None to keep the current one."""
        return self._device

    def _mode(self) -> Hashable:
        """Contexts of equal mode and constants share their runners."""
        return None

    def _place(self, homes: Mapping[str, Device], default: Device) -> tuple[Target, Device | None]:
        """A launch's target and device. `homes` has the device of each array that is on one."""
        device = _common_device(placement.get().device, homes) or default
        return target_of(device), device

    def _runner(self, spec: LaunchSpec) -> Runner:
        return compiled_runner(spec)

    def _on_launch(self, runner: Runner) -> None:
        """Called for each launch that passes its checks."""


@dataclass(frozen=True)
class LaunchRecord:
    """One launch in a TestLaunchContext.

    Attributes:
        mlir: Its test dispatch IR, which is a whole module for the stock `iree-compile`.
        flags: The flags that `iree-compile` needs.
        grid: The extent of each axis of the grid.
        constants: The symbols that are compiled in.
        workload: The symbols that are passed at run time.
    """

    mlir: str = field(repr=False)
    flags: list[str]
    grid: tuple[int, ...]
    constants: dict[Expr, int]
    workload: dict[Expr, int]


class TestLaunchContext(LaunchContext):
    """Generates and verifies test dispatch IR for each launch, then runs it unless `run=False`.

    Args:
        constants: As for `LaunchContext`.
        run: Whether launches run. If not, they only generate IR, and their outputs are zeros.
        print_ir: Whether to print each launch's IR.
        target: What to compile for, such as "cuda:sm_90". With `run=False`, no device is needed.
        device: As for `LaunchContext`.
        stream: As for `LaunchContext`.
        tensor_cores: As for `LaunchContext`.

    Attributes:
        launches: A record of each launch, with its `mlir`, `flags`, `grid`, `constants` and
            `workload`. The `mlir` is a whole module for the stock `iree-compile`, given `flags`.

    Example:
        >>> @tk.gen.thread(tkl.sym.N)
        ... def clear(y: tkl.OutputBuffer[tkl.sym.N, tkl.f64]):
        ...     y[tkl.program_id(0)] = 0
        >>> with tk.gen.TestLaunchContext(run=False) as context:
        ...     clear(np.ones(3))
        >>> context.launches[0].grid, "isolated_benchmark" in context.launches[0].mlir
        ((3,), True)
    """

    __test__ = False  # keeps pytest from collecting it
    _tunes = False

    def __init__(
        self,
        constants: Mapping[Expr, int] | None = None,
        *,
        run: bool = True,
        print_ir: bool = False,
        target: str | None = None,
        device: Device | str | None = None,
        stream: Stream | None = None,
        tensor_cores: bool | None = None,
    ) -> None:
        super().__init__(constants, device=device, stream=stream, tensor_cores=tensor_cores)
        self.launches: list[LaunchRecord] = []
        self._runs, self._prints = bool(run), print_ir
        self._target = None if target is None else targets.find_target(target)
        if self._target and run:  # refused now, if it can run nowhere
            place_target(self._target, stream.device if stream else self._device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Looks the target up again, since one that another release pickled has other fields."""
        target = state["_target"]
        vars(self).update(state, _target=target and targets.find_target(target.name))

    def _named_device(self) -> Device | None:
        """A target overrides an outer context's device, if that is of another kind."""
        outer, target = placement.get().device, self._target
        if self._device or not (self._runs and target and outer) or outer.kind == target.kind:
            return self._device
        return place_target(target, None)[1]

    def _mode(self) -> Hashable:
        return self._target and self._target.name, self._runs

    def _place(self, homes: Mapping[str, Device], default: Device) -> tuple[Target, Device | None]:
        if self._target is None:
            return super()._place(homes, default)
        device = placement.get().device
        if self._runs:
            return place_target(self._target, _common_device(device, homes))
        if self._target.name == "vulkan" and device and device.kind == "vulkan" and device.exist:
            return device._target, None
        return self._target, None

    def _runner(self, spec: LaunchSpec) -> Runner:
        return compiled_runner(spec, on_vm=True) if self._runs else DryRunner(spec)

    def _on_launch(self, runner: Runner) -> None:
        assert isinstance(runner, CompiledRunner)
        dense, values = runner.dense, runner.spec.values
        workload = dict(zip(dense.build.workload, dense.spec.workload, strict=True))
        record = LaunchRecord(
            mlir=dense.dispatch_ir(),
            flags=list(runner.spec.target.flags),
            grid=runner.spec.grid,
            constants={Expr(sym): value for sym, value in values.items() if sym not in workload},
            workload={Expr(sym): value for sym, value in workload.items()},
        )
        self.launches.append(record)
        if self._prints:
            print(record.mlir)


class DebugLaunchContext(LaunchContext):
    """Runs the kernel's own Python on NumPy, a program at a time, and checks for races.

    It takes the arguments of `LaunchContext`. A launch gets the constants that it would on its
    device, but runs on the host.

    Example:
        >>> @tk.gen.thread(2)
        ... def show(x: tkl.InputBuffer[2, tkl.i64]):
        ...     print(int(x[tkl.program_id(0)]))
        >>> with tk.gen.DebugLaunchContext():
        ...     show(np.array([7, 8]))
        7
        8
    """

    _tunes = False

    def _mode(self) -> Hashable:
        return "debug"

    def _runner(self, spec: LaunchSpec) -> Runner:
        return DebugRunner(spec)


class ContextState(NamedTuple):
    """The combined effect of all the launch contexts that are entered."""

    context: LaunchContext  # the innermost
    constants: dict[Symbol, int]
    tensor_cores: bool | None  # None leaves it to the target
    key: Hashable  # states with equal keys share their runners
    spelled: str = ""  # the constants as text. An older `torch.compile` cannot read the dict.

    def with_constants(self, constants: Mapping[Symbol, int]) -> ContextState:
        merged = {**self.constants, **constants}
        key = self.key, frozenset(constants.items())
        return self._replace(constants=merged, key=key, spelled=_spell(merged))

    def with_tensor_cores(self, are_used: bool | None) -> ContextState:
        return self._replace(tensor_cores=are_used, key=(self.key, are_used))

    def place(self, homes: Mapping[str, Device], default: Device) -> tuple[Target, Device | None]:
        """A launch's target and device. `homes` has the device of each array that is on one."""
        target, device = self.context._place(homes, default)
        return _with_tensor_cores(target, self.tensor_cores), device

    def target(self) -> Target:
        """The target of a launch on host arrays."""
        return self.place({}, CPU)[0]


_OUTERMOST = ContextState(LaunchContext(), {}, None, None)
entered: ContextVar[ContextState] = ContextVar("shark_tk launch context", default=_OUTERMOST)


def _spell(constants: Mapping[Symbol, int]) -> str:
    return " ".join([f"{sym.name}={value}" for sym, value in constants.items()])


def _with_tensor_cores(target: Target, are_used: bool | None) -> Target:
    if are_used is None or not isinstance(target, GpuTarget):
        return target
    return target.with_tensor_cores(are_used)


def target_of(device: Device) -> Target:
    """Raises if the device is absent. The CPU's needs no IREE, which the debugger never imports."""
    return targets.find_target(None) if device is CPU else device._target


def _common_device(chosen: Device | None, homes: Mapping[str, Device]) -> Device | None:
    """The device that the context, the stream and the arrays agree on, if any names one."""
    reason = f"the launch is on {chosen}"
    for name, home in homes.items():
        if chosen is None:
            chosen, reason = home, f"`{name}` is on {home}"
        elif home is not chosen:
            raise DeviceError(
                f"`{name}` is on {home}, but {reason}. Move it, with "
                f"`tk.asarray({name}, device={str(chosen)!r})`."
            )
    return chosen


def place_target(
    target: Target, device: Device | None, advice: str = " Pass `run=False`."
) -> tuple[Target, Device]:
    """Where a named target runs, on `device` or else the first that can, and its exact target."""
    if isinstance(target, CpuTarget) and device in (None, CPU):
        if target.runs_here():
            return target, CPU
    else:
        for candidate in [device] if device else devices_of(target.kind):
            if (exact := target_of(candidate)).groups[-1] == target.groups[-1]:
                uses_tensor_cores = isinstance(target, GpuTarget) and target.uses_tensor_cores
                return _with_tensor_cores(exact, uses_tensor_cores), candidate
    if device not in (None, CPU):
        raise DeviceError(f"{device} cannot run code for {target.name}.{advice}")
    present = "" if isinstance(target, CpuTarget) else f" {what_is_present()}"
    raise DeviceError(f"this machine cannot run code for {target.name}.{advice}{present}")
