"""Finds the Python state that a traced loop or branch changes and does not carry.

Such a change happens once, while tracing, however often the compiled code takes that path. It is
harmless unless something reads the state afterwards, or on the next trip.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from shark_tk.errors import BadVariableError, Error, Location, is_users
from shark_tk.lang.state import provenance
from shark_tk.lang.state.reachability import Reach
from shark_tk.lang.state.recorder import OUTSIDE, Effect, Recorder, Saved, Span, current
from shark_tk.lang.state.storage import (
    MISSING,
    WHOLE,
    Contents,
    Element,
    Entry,
    Storage,
    is_same,
)

Result = TypeVar("Result")

# The choices for a loop. Those for a branch are its two arms.
ONE_TRIP, NO_TRIP, SECOND_TRIP = range(3)


class Carried(Protocol):
    """A variable whose changes a region does carry."""

    name: str
    storage: Storage | None
    is_shared: bool  # whether other objects can show its changes, as a list does its item's

    def get(self) -> Any: ...
    def put_back(self, value: Any) -> None: ...


class Path(NamedTuple):
    span: Span
    changes: list[Saved]
    effects: list[Effect]


class Conflict(NamedTuple):
    effect: Effect
    read_at: Location | None
    is_between_trips: bool


class Effects:
    """Those of one loop or branch. With no recorder, as in the debugger, it does nothing."""

    def __init__(
        self, kind: str, variables: Sequence[Carried] = (), *, can_skip: bool = True
    ) -> None:
        """`kind` is "branch", "loop", "scan", or "iteration": steps after a traced exit."""
        self.kind, self._variables, self._can_skip = kind, variables, can_skip
        self._recorder = recorder = current.get()
        self._paths: list[Path] = []
        self._escaped: Exception | None = None
        self._is_listed = False
        self._locals: dict[str, Any] = {}  # for messages
        self._globals: dict[str, Any] = {}
        self.choice, self.location = 0, Location.of_caller()
        if recorder is not None:
            # Not the whole location, whose code object is slow to hash.
            parent, line = recorder.spans[-1], self.location.line if self.location else None
            parent.regions[line] += 1
            self.site = (*parent.site, line, parent.regions[line])
            self.choice = (recorder.choices or {}).get(self.site, 0)
            self._use_variables(recorder)

    def repeated(self, trace: Callable[[Effects], Result]) -> Result:
        """Trace a loop's body. If the choice is its second trip, the first is thrown away."""
        if self._recorder is not None and self.choice == SECOND_TRIP:
            trace(self)
            self._recorder.restore(self._paths[-1].changes)
            self._paths.clear()
        result = trace(self)
        self.finish()
        return result

    @contextlib.contextmanager
    def path(self) -> Iterator[None]:
        """Round each arm, or each pass over a loop's body."""
        if (recorder := self._recorder) is None:
            yield
            return
        site = (*self.site, len(self._paths) if self.kind == "branch" else 0)
        self._escaped = None  # a loop may be traced again after an error
        with recorder.span(site, repeats=self.kind in ("loop", "scan")) as span:
            for variable in self._variables:
                if variable.storage is not None:
                    recorder.touch(variable.storage)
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
                self._close(recorder, span, entry)
        if self.kind == "branch":
            self._publish(recorder, self._paths[-1:])

    def finish(self) -> None:
        if (recorder := self._recorder) is None or not self._paths:
            return
        if self.kind == "branch":
            first, second = (path.span.overwritten for path in self._paths)
            recorder.spans[-1].overwritten |= first & second
        else:
            self._publish(recorder, self._paths)
        if recorder.choices is not None and self.kind == "branch":
            recorder.restore(self._paths[self.choice].changes)
        elif recorder.choices is not None and self.kind != "iteration" and self.choice != NO_TRIP:
            recorder.restore(self._paths[-1].changes)
        if self.effects() and not recorder.is_rehearsal:
            _read_from_opaque_frames(recorder)

    def effects(self) -> list[Effect]:
        return [effect for path in self._paths for effect in path.effects]

    def conflicts(self) -> list[Conflict]:
        """The changes that something reads. They are all known only once the trace has ended."""
        found = [
            Conflict(effect, path.span.inputs[effect.storage.address], True)
            for path in self._paths
            for effect in path.effects
            if path.span.repeats and effect.storage.address in path.span.inputs
        ]
        return [Conflict(x, x.read_at, False) for x in self.effects() if x.is_read] + found

    def alternatives(self) -> list[int] | None:
        """The other choices that a run could make here. None if no choices cover them all."""
        conflicts = self.conflicts()
        is_between_trips = any(x.is_between_trips for x in conflicts)
        if self.kind == "iteration" or not all(self._can_undo(x.effect) for x in conflicts):
            return None
        if self.kind == "branch":
            return [1]
        if self.choice == SECOND_TRIP and is_between_trips:
            return None  # it has not settled after one trip, as a cache does
        return [NO_TRIP] * self._can_skip + [SECOND_TRIP] * is_between_trips

    def innocence(self, effect: Effect) -> tuple[bool, bool]:
        """A sort key. An iterator is the likeliest culprit, and a new key in a dict the least."""
        storage = effect.storage
        befores = (path.span.before.get(storage.address) for path in self._paths)
        is_new = any(saved is not None and saved.state is MISSING for saved in befores)
        return self._can_undo(effect), is_new

    def _can_undo(self, effect: Effect) -> bool:
        assert self._recorder is not None
        return effect.storage.is_restorable and self._recorder.has_written(effect.storage.owner)

    def refusal(self, effect: Effect, consequence: str) -> Error:
        place = "after the traced exit from the loop" if self.kind == "iteration" else None
        place = place or f"inside the traced {self.kind}"
        return BadVariableError(
            f"{self._subject(effect)} changes {place}{_on_line(self.location)}, and "
            f"{consequence}. Python runs there only while tracing, so the compiled kernel cannot "
            "repeat or skip that change. Keep the value in a variable that is assigned there, or "
            "in a buffer, or make the change beforehand.",
            effect.location,
        )

    def explain(self, conflict: Conflict) -> Error:
        when = "the next trip reads it" if conflict.is_between_trips else "is read afterwards"
        return self.refusal(conflict.effect, when + _on_line(conflict.read_at))

    def _subject(self, effect: Effect) -> str:
        """The state, by the name of a variable that leads to it."""
        storage, assigned = effect.storage, {variable.name for variable in self._variables}
        if storage.is_variable or storage.owner is self._globals:
            return storage.describe()
        tables = {n: x for n, x in self._globals.items() if x is storage.owner}
        named = [
            x for x in (self._locals | tables).items() if not x[0].startswith(provenance.PREFIX)
        ]
        for name, value in sorted(named, key=lambda x: (callable(x[1]), x[0] in assigned)):
            if value is storage.owner and storage.key is WHOLE:
                return f"`{name}`"
            if any(x.owner is storage.owner for x in Reach([value]).read):
                kind = "a number" if isinstance(storage.load(), int | float) else "a value"
                if isinstance(storage, Entry | Element):
                    return f"{kind} in `{name}`, at {storage.key!r},"
                return f"{storage.describe()} in `{name}`"
        return storage.describe()

    def _use_variables(self, recorder: Recorder) -> None:
        for variable in self._variables:
            if variable.storage is not None:
                if variable.storage.is_variable:
                    recorder.meet(variable.storage.owner, OUTSIDE)
                recorder.commit_causes(variable.storage)
            _read_containers(recorder, variable.get())

    def _close(self, recorder: Recorder, span: Span, entry: list[tuple[Carried, Any]]) -> None:
        exits = [(variable, variable.get()) for variable, _ in entry]
        for variable, value in reversed(entry):
            variable.put_back(value)
        changes = _uncarried(span, [x.storage for x in self._variables if x.storage is not None])
        if recorder.choices is not None and self.kind != "iteration":
            recorder.restore(span.before[x.storage.address] for x in reversed(changes))
        for variable, value in exits:
            variable.put_back(value)
        effects = [
            Effect(x.storage, span.written_at.get(id(x.storage.owner)) or self.location)
            for x in changes
        ]
        if effects and not self._is_listed:
            self._is_listed = True
            recorder.regions.append(self)
            frame = next(_user_frames(recorder), sys._getframe())
            self._locals, self._globals = dict(frame.f_locals), frame.f_globals
        self._paths.append(Path(span, changes, effects))

    def _publish(self, recorder: Recorder, paths: Sequence[Path]) -> None:
        for path in paths:
            for effect in path.effects:
                known = recorder.history(effect.storage.owner).effects
                known.setdefault(effect.storage.key, []).append(effect)

    def _check_escape(self) -> Error | None:
        if self._escaped is None:
            return None
        return BadVariableError(
            f"a {type(self._escaped).__name__} was raised inside this traced {self.kind} and "
            "caught outside it. That happened while tracing, whatever the data. Catch it inside, "
            "or set a flag there and test the flag.",
            self.location,
        )


def _uncarried(span: Span, carried: Sequence[Storage]) -> list[Saved]:
    keys: dict[int, set[Hashable]] = {}
    for storage in carried:
        keys.setdefault(id(storage.owner), set()).add(storage.key)

    def is_carried(storage: Storage, state: Any) -> bool:
        own = keys.get(id(storage.owner), ())
        if own and isinstance(storage, Contents):
            before = span.before[storage.address].state
            return is_same(storage.without(before, own), storage.without(state, own))
        return storage.key in own

    return [change for change in span.changes() if not is_carried(*change)]


def _read_containers(recorder: Recorder, value: Any) -> None:
    """A region takes the items of the lists and dicts that it carries."""
    if type(value) in (list, dict):
        recorder.history(value)
        recorder.read(Contents(value))
    if type(value) in (list, dict) or isinstance(value, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _read_containers(recorder, item)


def _read_from_opaque_frames(recorder: Recorder) -> None:
    """A caller with no source may read whatever it can reach, once the region has ended."""
    for frame in _user_frames(recorder):
        if not provenance.is_instrumented(frame.f_code):
            recorder.read_all(Reach([], frame))


def _user_frames(recorder: Recorder) -> Iterator[FrameType]:
    """From the innermost to the kernel's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not recorder.root:
        if is_users(frame) and not provenance.is_library(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def _on_line(location: Location | None) -> str:
    return f" on line {location.line}" if location else ""
