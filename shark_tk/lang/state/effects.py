"""Finds the changes to Python state that a traced loop or branch cannot carry.

A *side effect* happens once, while tracing, however often the compiled code takes that path. It is
harmless unless something reads the state afterwards, or in the next iteration.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from shark_tk.errors import BadVariableError, Error, Location, is_users
from shark_tk.lang.state.provenance import PREFIX, is_instrumented, is_library
from shark_tk.lang.state.reachability import ReachableState
from shark_tk.lang.state.recorder import (
    BEFORE_TRACE,
    Recorder,
    SavedState,
    SideEffect,
    TraceSegment,
    active_recorder,
)
from shark_tk.lang.state.storage import (
    MISSING,
    WHOLE,
    Contents,
    DictEntry,
    ListItem,
    Storage,
    is_same,
)

Result = TypeVar("Result")

# A *choice* says whose side effects survive a region in a dry run. A branch's choices are its two
# arms, and these are a loop's.
ONE_ITERATION, NO_ITERATIONS, TWO_ITERATIONS = range(3)


class CarriedVariable(Protocol):
    """A variable whose changes a region does carry: see control_flow/variables.py."""

    name: str
    storage: Storage | None
    is_shared: bool  # whether it is an item or an attribute, so that its owner changes with it

    def get(self) -> Any: ...
    def restore(self, value: Any) -> None: ...


class PathEffects(NamedTuple):
    """The side effects of one arm of a branch, or of one pass over a loop's body."""

    segment: TraceSegment
    changes: list[SavedState]
    effects: list[SideEffect]


class Conflict(NamedTuple):
    """A side effect, and a read that observes it."""

    effect: SideEffect
    read_at: Location | None
    crosses_iterations: bool


class EffectLog(list["RegionEffects"]):
    """The regions of one trace that had side effects."""


class RegionEffects:
    """Tracks the side effects of one loop or branch. With no recorder, it does nothing."""

    def __init__(
        self, kind: str, variables: Sequence[CarriedVariable] = (), *, can_skip: bool = True
    ) -> None:
        """`kind` is "branch", "loop", "scan" or "iteration".

        An "iteration" is the advancing of an unrolled loop's iterator after a traced `break`.
        `can_skip` says whether a loop might run no iterations.
        """
        self.kind, self._variables, self._can_skip = kind, variables, can_skip
        self._recorder = recorder = active_recorder.get()
        self._paths: list[PathEffects] = []
        self._escaped: Exception | None = None
        self._is_listed = False
        self._locals: dict[str, Any] = {}  # the user's variables, to name state in messages
        self._globals: dict[str, Any] = {}
        self.choice, self.location = ONE_ITERATION, Location.of_caller()  # or a branch's first arm
        if recorder is not None:
            # The site uses only the line, because a location's code object is slow to hash.
            parent, line = recorder.segments[-1], self.location.line if self.location else None
            parent.regions[line] += 1
            self.site = (*parent.site, line, parent.regions[line])
            self.choice = (recorder.choices or {}).get(self.site, ONE_ITERATION)
            self._use_variables(recorder)

    def repeated(self, trace: Callable[[RegionEffects], Result]) -> Result:
        """Trace a loop's body. For TWO_ITERATIONS, trace it twice and keep the second result."""
        if self._recorder is not None and self.choice == TWO_ITERATIONS:
            trace(self)
            self._recorder.restore(self._paths[-1].changes)
            self._paths.clear()
        result = trace(self)
        self.finish()
        return result

    @contextlib.contextmanager
    def path(self) -> Iterator[None]:
        """Enclose the tracing of one arm, or of one pass over a loop's body."""
        if (recorder := self._recorder) is None:
            yield
            return
        site = (*self.site, len(self._paths) if self.kind == "branch" else 0)
        self._escaped = None  # a loop may be traced again after an error
        with recorder.segment(site, repeats=self.kind in ("loop", "scan")) as segment:
            for variable in self._variables:
                if variable.storage is not None:
                    recorder.save(variable.storage)
                    recorder.note_written(variable.storage)
            entry = [(x, x.get()) for x in self._variables if x.is_shared]
            try:
                yield
                self._use_variables(recorder)
            except Exception as error:
                self._escaped = error
                recorder.checks.append(self._check_escape)
                raise
            finally:
                self._close(recorder, segment, entry)
        if self.kind == "branch":
            _publish(recorder, self._paths[-1].effects)

    def finish(self) -> None:
        """End the region. If the recorder has choices, apply the chosen path's side effects."""
        if (recorder := self._recorder) is None or not self._paths:
            return
        if self.kind == "branch":
            first, second = (path.segment.overwritten for path in self._paths)
            recorder.segments[-1].overwritten |= first & second
        else:
            _publish(recorder, self.effects())
        if recorder.choices is not None:
            if self.kind == "branch":
                recorder.restore(self._paths[self.choice].changes)
            elif self.kind != "iteration" and self.choice != NO_ITERATIONS:
                recorder.restore(self._paths[-1].changes)
        if self.effects() and not recorder.is_partial:
            _read_from_opaque_frames(recorder)

    def effects(self) -> list[SideEffect]:
        return [effect for path in self._paths for effect in path.effects]

    def conflicts(self) -> list[Conflict]:
        """The side effects that something reads. The list is complete once the trace has ended."""
        found = [
            Conflict(effect, path.segment.inputs[effect.storage.address], True)
            for path in self._paths
            for effect in path.effects
            if path.segment.repeats and effect.storage.address in path.segment.inputs
        ]
        return [Conflict(x, x.read_at, False) for x in self.effects() if x.is_read] + found

    def alternatives(self) -> list[int] | None:
        """The other choices to try here, or None if no set of choices covers every outcome."""
        conflicts = self.conflicts()
        crosses_iterations = any(x.crosses_iterations for x in conflicts)
        if self.kind == "iteration" or not all(self._can_undo(x.effect) for x in conflicts):
            return None
        if self.kind == "branch":
            return [1]
        if self.choice == TWO_ITERATIONS and crosses_iterations:
            return None  # a cache would have stopped changing after one iteration
        return [NO_ITERATIONS] * self._can_skip + [TWO_ITERATIONS] * crosses_iterations

    def blame_rank(self, effect: SideEffect) -> tuple[bool, bool]:
        """A sort key, least for the side effect that an error should name.

        One that cannot be undone, such as an iterator's, comes first, and a new dict key last.
        """
        storage = effect.storage
        befores = (path.segment.before.get(storage.address) for path in self._paths)
        is_new = any(saved is not None and saved.state is MISSING for saved in befores)
        return self._can_undo(effect), is_new

    def _can_undo(self, effect: SideEffect) -> bool:
        assert self._recorder is not None
        return effect.storage.is_restorable and self._recorder.has_written(effect.storage.owner)

    def refusal(self, effect: SideEffect, consequence: str) -> Error:
        place = "after the traced exit from the loop" if self.kind == "iteration" else None
        place = place or f"inside the traced {self.kind}"
        return BadVariableError(
            f"{self._subject(effect)} changes {place}{on_line(self.location)}, and "
            f"{consequence}. Python runs there only while tracing, so the compiled kernel cannot "
            "repeat or skip that change. Keep the value in a variable that is assigned there, or "
            "in a buffer, or make the change beforehand.",
            effect.location,
        )

    def explain(self, conflict: Conflict) -> Error:
        when = (
            "the next iteration reads it" if conflict.crosses_iterations else "is read afterwards"
        )
        return self.refusal(conflict.effect, when + on_line(conflict.read_at))

    def _subject(self, effect: SideEffect) -> str:
        """Describe the changed state, if possible by the name of a variable that leads to it."""
        storage, assigned = effect.storage, {variable.name for variable in self._variables}
        if storage.is_variable or storage.owner is self._globals:
            return storage.describe()
        tables = {n: x for n, x in self._globals.items() if x is storage.owner}
        named = [x for x in (self._locals | tables).items() if not x[0].startswith(PREFIX)]
        for name, value in sorted(named, key=lambda x: (callable(x[1]), x[0] in assigned)):
            if value is storage.owner and storage.key is WHOLE:
                return f"`{name}`"
            if any(x.owner is storage.owner for x in ReachableState([value]).read):
                kind = "a number" if isinstance(storage.load(), int | float) else "a value"
                if isinstance(storage, DictEntry | ListItem):
                    return f"{kind} in `{name}`, at {storage.key!r},"
                return f"{storage.describe()} in `{name}`"
        return storage.describe()

    def _use_variables(self, recorder: Recorder) -> None:
        """Record that the region uses the value of each variable that it carries."""
        for variable in self._variables:
            if variable.storage is not None:
                if variable.storage.is_variable:
                    recorder.note_birth(variable.storage.owner, BEFORE_TRACE)
                recorder.commit_dependencies(variable.storage)
            _read_containers(recorder, variable.get())

    def _close(
        self, recorder: Recorder, segment: TraceSegment, entry: list[tuple[CarriedVariable, Any]]
    ) -> None:
        """End a path, and collect its side effects.

        Carried items and attributes get their `entry` values back for the comparison, so that a
        container is not taken to have changed because of them.
        """
        exits = [(variable, variable.get()) for variable, _ in entry]
        for variable, value in reversed(entry):
            variable.restore(value)
        changes = _uncarried(segment, [x.storage for x in self._variables if x.storage is not None])
        if recorder.choices is not None and self.kind != "iteration":
            recorder.restore(segment.before[x.storage.address] for x in reversed(changes))
        for variable, value in exits:
            variable.restore(value)
        effects = [
            SideEffect(x.storage, segment.written_at.get(id(x.storage.owner)) or self.location)
            for x in changes
        ]
        if effects and not self._is_listed:
            self._is_listed = True
            recorder.analysis(EffectLog).append(self)
            frame = next(_user_frames(recorder), sys._getframe())
            self._locals, self._globals = dict(frame.f_locals), frame.f_globals
        self._paths.append(PathEffects(segment, changes, effects))

    def _check_escape(self) -> Error | None:
        if self._escaped is None:
            return None
        return BadVariableError(
            f"a {type(self._escaped).__name__} was raised inside this traced {self.kind} and "
            "caught outside it. That happened while tracing, whatever the data. Catch it inside, "
            "or set a flag there and test the flag.",
            self.location,
        )


def _publish(recorder: Recorder, effects: Sequence[SideEffect]) -> None:
    """Attach side effects to their objects' histories, where later reads will find them."""
    for effect in effects:
        known = recorder.history(effect.storage.owner).effects
        known.setdefault(effect.storage.key, []).append(effect)


def _uncarried(segment: TraceSegment, carried: Sequence[Storage]) -> list[SavedState]:
    """The changes in a segment, other than those to the carried storages."""
    keys: dict[int, set[Hashable]] = {}
    for storage in carried:
        keys.setdefault(id(storage.owner), set()).add(storage.key)

    def is_carried(storage: Storage, state: Any) -> bool:
        own = keys.get(id(storage.owner), ())
        if own and isinstance(storage, Contents):
            before = segment.before[storage.address].state
            return is_same(storage.without(before, own), storage.without(state, own))
        return storage.key in own

    return [change for change in segment.changes() if not is_carried(*change)]


def _read_containers(recorder: Recorder, value: Any) -> None:
    """Record a read of each list and dict in a carried value, since the region copies them."""
    if type(value) in (list, dict):
        recorder.history(value)
        recorder.read(Contents(value))
    if type(value) in (list, dict) or isinstance(value, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _read_containers(recorder, item)


def _read_from_opaque_frames(recorder: Recorder) -> None:
    """Assume that each uninstrumented caller reads all that it can reach, after the region."""
    for frame in _user_frames(recorder):
        if not is_instrumented(frame.f_code):
            recorder.read_all(ReachableState([], frame))


def _user_frames(recorder: Recorder) -> Iterator[FrameType]:
    """The user's frames, from the innermost to the kernel's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not recorder.root:
        if is_users(frame) and not is_library(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def on_line(location: Location | None) -> str:
    return f" on line {location.line}" if location else ""
