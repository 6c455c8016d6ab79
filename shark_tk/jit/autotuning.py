"""Autotuning: a launcher that chooses among candidate constants, and remembers its choice."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shark_tk.errors import BadValueError, LimitError
from shark_tk.ir.symbolic import Dim, Symbol, by_name
from shark_tk.jit.checks import size_in
from shark_tk.jit.contexts import ContextState, LaunchContext
from shark_tk.jit.definition import Definition
from shark_tk.jit.launcher import Bindings, Check, Constants, Launcher
from shark_tk.jit.runners.base import CompiledRunner, Runner
from shark_tk.lang.symbols import Expr
from shark_tk.runtime import cache
from shark_tk.runtime.arrays.adapter import Argument
from shark_tk.runtime.devices.device import CPU
from shark_tk.runtime.devices.threads import num_threads
from shark_tk.targets import Target

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Two GPUs can share a target, and yet favour different tiles.
_DEVICE_IDENTITY = (
    "device_name",
    "multi_processor_count",
    "l2_cache_size_bytes",
    "driver_version",
)


@dataclass(frozen=True)
class Tuning:
    """The arguments of `tk.autotune`, and its results. `bind` passes them on."""

    configs: list[Constants]
    key: list[Dim] | None
    budget: float
    executor: Executor | None = None
    rankings: dict[str, list[int]] = field(default_factory=dict)
    winners: dict[str, Constants] = field(default_factory=dict)  # the latest, by kind of target


class TunedLauncher(Launcher):
    """Tunes the symbols that the launch context and `bind` leave open."""

    def __init__(self, definition: Definition, bound: Bindings, tuning: Tuning) -> None:
        super().__init__(definition, bound)
        self.tuning, self.configs = tuning, tuning.configs
        self.best_config: dict[Expr, int] | None = None

    def derived(self, definition: Definition, bound: Bindings) -> TunedLauncher:
        return TunedLauncher(definition, bound, self.tuning)

    def ranked_configs(self, target: Target) -> list[Constants]:
        winner = self.tuning.winners.get(target.kind)
        return sorted(self.configs, key=lambda config: config is not winner)

    def _new_runner(
        self, state: ContextState, parts: Sequence[Any], arrays: list[Argument], scalars: list[Any]
    ) -> Runner:
        constants, check = self._checker(state, parts)
        candidates = _Candidates(state.context, constants, check)
        order = candidates.order
        if is_tuned := state.context._tunes and len(order) > 1:
            # The winner may not fit every shape in its bucket, so the rest follow it.
            # Candidates are timed on contiguous copies, whatever the arrays' layouts.
            timed = _Candidates(state.context, constants, lambda x: check(x).on_copies())
            order = [*self._ranking(timed, arrays, scalars), *order]
        for number, runner in candidates.fitting(order):
            with candidates.skipping_limits(number):
                runner.load()
                self.best_config = {Expr(x): runner.spec.values[x] for x in self.configs[number]}
                if is_tuned and runner.spec.programs:
                    self.tuning.winners[runner.spec.target.kind] = self.configs[number]
                return runner
        raise candidates.failure()

    def _ranking(
        self, candidates: _Candidates, arrays: list[Argument], scalars: list[Any]
    ) -> list[int]:
        """The candidates' numbers, fastest first: from memory, from disk, or by timing them."""
        order = candidates.order
        _, first = next(candidates.fitting(order), (0, None))
        if not isinstance(first, CompiledRunner) or not first.spec.programs:
            return []
        key, rankings = self._storage_key(first, order), self.tuning.rankings
        with self.definition.lock:
            if key not in rankings and (stored := _stored_ranking(key, order)):
                rankings[key] = stored
            if key not in rankings:
                from shark_tk.jit.search import Search

                search = Search(self.name, arrays, scalars, self.tuning.budget)
                fitting, executor = candidates.fitting(order), self.tuning.executor
                ranking = rankings[key] = search.rank(fitting, len(order), executor)
                if ranking:  # else an executor gave nothing, and a later process may do better
                    cache.write(key, json.dumps(ranking).encode())
            return rankings[key]

    def _storage_key(self, first: CompiledRunner, order: list[int]) -> str:
        """The cache key of a ranking, which digests all that could change the winner."""
        spec, tuning = first.spec, self.tuning
        dims = spec.specialization.workload if tuning.key is None else tuning.key
        device = spec.device
        facts = (
            first.build.compilation.key,  # covers the kernel's code, its dtypes and the machine
            [[(sym, config[sym]) for sym in by_name(config)] for config in tuning.configs],
            order,
            [(dim, _bucket(size_in(spec, dim, "the autotuning key"))) for dim in dims],
            num_threads()
            if device is CPU
            else [str(device), *(getattr(device, name) for name in _DEVICE_IDENTITY)],
            float(tuning.budget),
        )
        return f"ranking-{hashlib.sha256(repr(facts).encode()).hexdigest()}"


def _stored_ranking(key: str, candidates: Sequence[int]) -> list[int] | None:
    """The ranking in the disk cache. An entry that does not rank these candidates is dropped."""
    if (stored := cache.read(key)) is None:
        return None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if ranking := [candidates[candidates.index(x)] for x in json.loads(stored)]:
            return ranking
    cache.drop(key)
    return None


def _bucket(size: int) -> int:
    """The size, rounded up to a power of two."""
    return size and 1 << (size - 1).bit_length()


class _Candidates:
    """The configs, applied to one launch. Each is checked and traced only when it is reached."""

    def __init__(self, context: LaunchContext, constants: list[Constants], check: Check) -> None:
        self._context, self._constants, self._check = context, constants, check
        distinct: dict[frozenset[tuple[Symbol, int]], int] = {}
        for number, values in enumerate(constants):
            distinct.setdefault(frozenset(values.items()), number)
        self.order = list(distinct.values())  # configs that `bind` has made alike count once
        self._runners: dict[int, Runner] = {}
        self._errors: dict[int, BadValueError] = {}

    def fitting(self, order: Iterable[int]) -> Iterator[tuple[int, Runner]]:
        """Those of the candidates that pass the launch's checks and the limits."""
        for number in order:
            if number not in self._runners and number not in self._errors:
                self._try(number)
            if number not in self._errors:
                yield number, self._runners[number]

    def _try(self, number: int) -> None:
        try:
            spec = self._check(self._constants[number])
        except BadValueError as error:  # it fails `requires`, or does not fit the shapes
            self._errors[number] = error
            return
        with self.skipping_limits(number):  # any other error is a mistake in the kernel
            self._runners[number] = self._context._runner(spec)

    @contextlib.contextmanager
    def skipping_limits(self, number: int) -> Iterator[None]:
        try:
            yield
        except LimitError as error:
            self._errors[number] = error

    def failure(self) -> BadValueError:
        """The error to raise when no candidate fits."""
        error = self._errors[self.order[0]]
        if len({str(x) for x in self._errors.values()}) > 1:
            error.args = (f"no autotuning candidate fits. For the first, {error.args[0]}",)
        return error
