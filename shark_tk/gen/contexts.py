"""Launch contexts, which set constants and decide how the launches inside them run."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from shark_tk import targets
from shark_tk.errors import BadValueError
from shark_tk.gen.resolving import Resolved
from shark_tk.gen.runners import CompiledRunner, DebugRunner, DryRunner, Runner
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.symbols import Expr, as_constants
from shark_tk.targets.cpu import CpuTarget


class LaunchContext:
    """Compiles and runs, with constants that override the decorator's.

    Contexts nest: the innermost decides how a launch runs, and sees the constants of all.
    """

    _tunes = True  # whether an autotuned kernel times its candidates

    def __init__(
        self, constants: Mapping[Expr, int] | None = None, *, device: Any = None, stream: Any = None
    ) -> None:
        if device not in (None, "cpu") or stream is not None:
            raise BadValueError(
                "kernels run on the CPU, at once: `device` and `stream` must be None"
            )
        self._constants = as_constants(constants)
        self._target = targets.find_target(None)

    def __enter__(self) -> Self:
        outer = entered.get()
        constants = outer.constants | self._constants
        entered.set(Entered(self, constants, (self._mode(), frozenset(constants.items())), outer))
        return self

    def __exit__(self, *exception: object) -> None:
        entered.set(entered.get().outer or _OUTERMOST)

    def _mode(self) -> Any:
        """Contexts of equal mode and constants share their runners."""
        return None

    def _runner(self, resolved: Resolved) -> Runner:
        return CompiledRunner(resolved, self._target)

    def _note(self, runner: Runner) -> None:
        """Called for each launch that passes its checks."""


@dataclass(frozen=True)
class LaunchRecord:
    """One launch in a TestLaunchContext."""

    mlir: str = field(repr=False)
    flags: list[str]
    grid: tuple[int, ...]
    constants: dict[Expr, int]
    workload: dict[Expr, int]


class TestLaunchContext(LaunchContext):
    """Generates and verifies test dispatch IR for each launch, then runs it unless `run=False`.

    `launches` gets a record per launch. Its `mlir` is a whole module for the stock
    `iree-compile`, given its `flags`.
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
        device: Any = None,
        stream: Any = None,
    ) -> None:
        super().__init__(constants, device=device, stream=stream)
        self.launches: list[LaunchRecord] = []
        self._runs, self._prints, self._target = bool(run), print_ir, targets.find_target(target)
        if run and not (isinstance(self._target, CpuTarget) and self._target.runs_here()):
            raise BadValueError(f"this machine cannot run code for {target}. Pass `run=False`.")

    def _mode(self) -> Any:
        return self._target.name, self._runs

    def _runner(self, resolved: Resolved) -> Runner:
        return (CompiledRunner if self._runs else DryRunner)(resolved, self._target)

    def _note(self, runner: Runner) -> None:
        assert isinstance(runner, CompiledRunner)
        compilation, values = runner.build.compilation, runner.resolved.values
        workload = compilation.program.workload
        record = LaunchRecord(
            mlir=compilation.test_dispatch_ir(),
            flags=list(self._target.flags),
            grid=runner.resolved.grid,
            constants={Expr(sym): value for sym, value in values.items() if sym not in workload},
            workload={Expr(sym): values[sym] for sym in workload},
        )
        self.launches.append(record)
        if self._prints:
            print(record.mlir)


class DebugLaunchContext(LaunchContext):
    """Runs the kernel's own Python on NumPy, a program at a time, and checks for races."""

    _tunes = False

    def _mode(self) -> Any:
        return "debug"

    def _runner(self, resolved: Resolved) -> Runner:
        return DebugRunner(resolved)


class Entered(NamedTuple):
    context: LaunchContext
    constants: dict[Symbol, int]
    key: Any
    outer: Entered | None


_OUTERMOST = Entered(LaunchContext(), {}, None, None)
entered: ContextVar[Entered] = ContextVar("shark_tk launch context", default=_OUTERMOST)
