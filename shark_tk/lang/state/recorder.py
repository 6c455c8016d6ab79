"""Records which Python state a trace reads and changes, and which of its reads matter.

A read whose value is only stored again, as in `calls += 1` or `log.append(calls)`, is *deferred*.
It is *committed* when what it was stored in is itself read for any other purpose. So a counter or a
log is no input to the trace until something depends on it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CellType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shark_tk.errors import Error, Location
from shark_tk.lang.state.provenance import is_instrumented
from shark_tk.lang.state.reachability import Reach, is_stateless
from shark_tk.lang.state.storage import (
    WHOLE,
    Address,
    ArrayBytes,
    Position,
    Storage,
    is_same,
    memory_owner,
)

if TYPE_CHECKING:
    from shark_tk.lang.state.aliases import Copy
    from shark_tk.lang.state.effects import Effects

OUTSIDE = 0  # the age of what existed before the trace

current: ContextVar[Recorder | None] = ContextVar("shark_tk recorder", default=None)


class Saved(NamedTuple):
    storage: Storage
    state: Any


@dataclass(eq=False)
class Span:
    """A stretch of tracing: all of it, one arm of a branch, or one pass over a loop's body."""

    start: int
    repeats: bool = False
    site: tuple[Hashable, ...] = ()  # names its loop or branch alike in every trace of the kernel
    regions: Counter[int | None] = field(default_factory=Counter)  # so far, by line
    # The storages that are older than the span and were touched in it, as it first found them.
    before: dict[Address, Saved] = field(default_factory=dict)
    overwritten: set[Address] = field(default_factory=set)
    inputs: dict[Address, Location | None] = field(default_factory=dict)  # committed reads
    deferred: set[Address] = field(default_factory=set)
    written_at: dict[int, Location | None] = field(default_factory=dict)  # by owner

    def changes(self) -> list[Saved]:
        """Each storage that has changed, with its state now."""
        states = (Saved(x.storage, x.storage.load()) for x in self.before.values())
        return [x for x in states if not is_same(x.state, self.before[x.storage.address].state)]


@dataclass(eq=False)
class Effect:
    """A change under a traced loop or branch that the region does not carry."""

    storage: Storage
    location: Location | None
    read_at: Location | None = None
    is_read: bool = False


@dataclass(eq=False, slots=True)
class Flow:
    """Deferred reads: one of a storage, or all those that a statement's value comes from."""

    causes: list[Flow] = field(default_factory=list)
    storage: Storage | None = None
    spans: Iterable[Span] = ()  # those whose first state of the storage it saw
    effects: Iterable[Effect] = ()
    time: int = 0
    is_committed: bool = False
    is_in_place: bool = False  # its statement changes an object, and leaves the variable as it is


class Write(NamedTuple):
    time: int
    loops: tuple[int, ...]  # the start of each loop that it is in, outermost first
    location: Location | None


@dataclass(eq=False)
class History:
    """What is known of one owner."""

    causes: dict[Hashable, list[Flow]] = field(default_factory=dict)
    effects: dict[Hashable, list[Effect]] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    last_read: int = 0


class IrreversibleError(BaseException):
    """A trace on the side would advance one of the user's iterators. No `except` may hide it."""


class Recorder:
    def __init__(
        self, choices: Mapping[Hashable, int] | None = None, is_aside: bool = False
    ) -> None:
        """With `choices`, each region keeps the changes of just the path that they give it."""
        self.choices, self.is_aside = choices, is_aside
        self.regions: list[Effects] = []  # those with changes that they do not carry
        self.checks: list[Callable[[], Error | None]] = []  # for when the trace has ended
        self.copies: dict[int, Copy] = {}  # the lists and dicts that regions have rebuilt
        self.uncarried: set[Address] = set()  # counters from outside, which stay Python's
        self.missed_keys: dict[Address, Error] = {}  # that might have matched, with their refusals
        self.shadowed_keys: dict[Address, tuple[Any, Any]] = {}  # the dict, and a later key
        self.cache_sizes: dict[int, tuple[dict[Any, Any], int]] = {}  # as first found
        self.arguments: Flow | None = None  # the deferred reads of the call that is starting
        self.last_set: Any = ()  # the latest set to be an operand
        self.root: FrameType | None = None  # the frame that called the kernel
        self.time = OUTSIDE + 1
        self.spans = [Span(self.time)]
        self._ages: dict[int, tuple[int, Any]] = {}  # with the object, so that no id is reused
        self._histories: dict[int, History] = {}
        # Other threads change state too, so only what the kernel wrote is ever put back.
        self._written: dict[int, set[Hashable]] = {}  # the keys, by owner
        self._exposed: dict[object, list[Saved]] = {}  # to each piece of opaque code that may run

    @property
    def is_rehearsal(self) -> bool:
        """Whether it records just one loop or branch, for the debugger."""
        return self.root is None

    @contextlib.contextmanager
    def span(self, site: tuple[Hashable, ...], *, repeats: bool) -> Iterator[Span]:
        self.spans.append(Span(self.tick(), repeats, site))
        try:
            yield self.spans[-1]
        finally:
            self.spans.pop()

    def tick(self) -> int:
        self.time += 1
        return self.time

    def age(self, value: Any) -> int:
        """A time at which the object already existed. One that was never met before is new."""
        if (known := self._ages.get(id(value))) is None:
            self.meet(value, self.time)
            known = self._ages.get(id(value), (self.time, value))
        return known[0]

    def meet(self, value: Any, age: int) -> None:
        """Give an age to an object that has none, and to those that it holds for good."""
        if id(value) in self._ages or is_stateless(value):
            return
        cls = type(value)
        self._ages[id(value)] = OUTSIDE if issubclass(cls, type | ModuleType) else age, value
        for part in _fixed_parts(value):
            self.meet(part, age)

    def is_private(self, cell: CellType) -> bool:
        """Whether a variable is too new, and too plain, for a read of it to need a record."""
        known = self._ages.get(id(cell))
        is_new = known is not None and known[0] >= self.spans[-1].start
        return is_new and id(cell) not in self._histories

    def is_inherited(self, storage: Storage) -> bool:
        """Whether it still has what it had before the trace."""
        is_set = any(storage.address in span.overwritten for span in self.spans)
        return self.age(storage.owner) == OUTSIDE and not is_set

    def history(self, owner: Any) -> History:
        self.age(owner)
        return self._histories.get(id(owner)) or self._histories.setdefault(id(owner), History())

    def touch(self, storage: Storage) -> list[Span]:
        """Save a storage before it can change. Gives the spans that it is older than."""
        age = self.age(storage.owner)
        spans = [span for span in self.spans if age < span.start]
        if new := [span for span in spans if storage.address not in span.before]:
            if self.is_aside and isinstance(storage, Position) and new[0] is self.spans[0]:
                self._check_advance()
            saved = Saved(storage, storage.load())
            for span in new:
                span.before[storage.address] = self._at_start(span, saved)
            for value in storage.held(saved.state):
                self.meet(value, new[0].start - 1)
        return spans

    def _at_start(self, span: Span, now: Saved) -> Saved:
        """A part of a list or dict may be met only after all of it has been changed."""
        storage = now.storage
        whole = span.before.get((id(storage.owner), WHOLE))
        if whole is None or WHOLE not in self._written.get(id(storage.owner), ()):
            return now
        return Saved(storage, storage.within(whole.state))

    def _check_advance(self) -> None:
        """Under a traced region, a whole trace goes on: if the items matter, it is refused."""
        if self.is_rehearsal or len(self.spans) == 1:
            raise IrreversibleError

    def read(self, storage: Storage, flow: Flow | None = None) -> None:
        """With a `flow`, the read is deferred."""
        if (read := self._read(storage)) is None:
            return
        if flow is None or flow.is_committed:
            self.commit(read)
        else:
            flow.causes.append(read)
            for span in read.spans:
                span.deferred.add(storage.address)

    def update(self, storage: Storage, flow: Flow | None = None) -> None:
        """The new state comes from the old, and from the flow."""
        causes = [x for x in (self._read(storage), flow) if x is not None]
        self._note_write(storage, causes, replaces=True)

    def overwrite(self, storage: Storage, flow: Flow | None = None) -> None:
        """The new state comes from the flow alone."""
        is_old = bool(self.touch(storage))
        if is_old:
            self.spans[-1].overwritten.add(storage.address)
        # Under a traced branch, the old state may survive.
        is_certain = not is_old or len(self.spans) == 1
        self._note_write(storage, [flow] if flow and flow.causes else [], replaces=is_certain)

    def read_all(
        self, reach: Reach, flow: Flow | None = None, *, may_write: bool = False
    ) -> Callable[[], None]:
        """For code that could touch all of this. The result may be called once that has run."""
        for step in reach.steps:
            if isinstance(step, Storage):
                self.touch(step)
            else:
                self.meet(step.value, OUTSIDE if step.holder is None else self.age(step.holder))
        for cache in reach.caches:
            self.cache_sizes.setdefault(id(cache), (cache, len(cache)))
        for storage in reach.read:
            self.read(storage, flow)
        for storage in [*reach.updated, *(reach.read if may_write else ())]:
            causes = [x for x in (self._read(storage), flow) if x is not None]
            self._note_causes(storage, causes, replaces=True)
        exposed = [*reach.updated, *(reach.read if may_write or reach.has_user_code else ())]
        outside = (x for x in exposed if self.age(x.owner) == OUTSIDE)
        self._exposed[reach] = [Saved(x, x.load()) for x in outside]
        return functools.partial(self._settle, reach)

    def _settle(self, reach: object) -> None:
        for storage, state in self._exposed.pop(reach, ()):
            if not storage.has(state):
                self.note_written(storage)

    def note_written(self, storage: Storage) -> None:
        self._written.setdefault(id(storage.owner), set()).add(storage.key)

    def has_written(self, owner: Any) -> bool:
        """Whether the kernel has changed some part of an object."""
        for reach in list(self._exposed):
            self._settle(reach)
        return id(owner) in self._written or self.age(owner) != OUTSIDE

    def restore(self, states: Iterable[Saved]) -> None:
        for storage, state in states:
            if storage.is_restorable and self._is_own(storage) and not storage.has(state):
                storage.store(state)

    def roll_back(self) -> None:
        """Undoes the whole trace."""
        self.restore(reversed(self.spans[0].before.values()))

    def _is_own(self, storage: Storage) -> bool:
        if not self.has_written(storage.owner):
            return False
        keys = self._written.get(id(storage.owner))
        is_overlapped = keys is None or WHOLE in keys or isinstance(storage, ArrayBytes)
        return is_overlapped or storage.key in (keys or ())

    def commit(self, flow: Flow | None) -> None:
        pending = [flow] if flow else []
        while pending:
            flow = pending.pop()
            if flow.is_committed:
                continue
            flow.is_committed = True
            pending += flow.causes
            if flow.storage is not None:
                self._commit_read(flow, flow.storage)

    def commit_causes(self, storage: Storage) -> None:
        """The storage's value is used, but as a loop or branch carries it, and not by a read."""
        self.touch(storage)
        if history := self._histories.get(id(storage.owner)):
            for causes in storage.overlapping(history.causes):
                self.commit(Flow(causes))

    def _commit_read(self, read: Flow, storage: Storage) -> None:
        for span in read.spans:
            if storage.address not in span.inputs:
                span.inputs[storage.address] = Location.of_caller() if span.repeats else None
        for effect in read.effects:
            if not effect.is_read:
                effect.is_read, effect.read_at = True, Location.of_caller()
        if history := self._histories.get(id(storage.owner)):
            history.last_read = max(history.last_read, read.time)

    def _read(self, storage: Storage) -> Flow | None:
        spans, history = self.touch(storage), self._histories.get(id(storage.owner))
        if not spans and history is None:
            return None
        whole = id(storage.owner), WHOLE
        for depth in range(len(spans) - 1, -1, -1):
            if not spans[depth].overwritten.isdisjoint((storage.address, whole)):
                spans = spans[depth + 1 :]
                break
        read = Flow([], storage, spans, time=self.tick())
        if history is not None:
            causes = storage.overlapping(history.causes)
            read.causes = [x for flows in causes for x in flows if not x.is_committed]
            read.effects = [x for found in storage.overlapping(history.effects) for x in found]
        return read

    def _note_write(self, storage: Storage, causes: list[Flow], *, replaces: bool) -> None:
        self.note_written(storage)
        self._note_causes(storage, causes, replaces=replaces)

    def _note_causes(self, storage: Storage, causes: list[Flow], *, replaces: bool) -> None:
        owner = storage.owner
        if storage.is_variable and not causes and self.is_private(owner):
            return
        history = self.history(owner)
        earlier = [] if replaces else history.causes.get(storage.key, [])
        history.causes[storage.key] = [x for x in (*earlier, *causes) if not x.is_committed]
        location = Location.of_caller()
        for span in self.spans[1:]:
            span.written_at[id(owner)] = location
        if type(owner) in (list, dict):
            loops = tuple(span.start for span in self.spans if span.repeats)
            history.writes.append(Write(self.tick(), loops, location))


def _fixed_parts(value: Any) -> Iterable[Any]:
    cls = type(value)
    if issubclass(cls, tuple | frozenset):
        return (tuple if issubclass(cls, tuple) else frozenset).__iter__(value)
    if issubclass(cls, np.ndarray | np.void):
        return (memory_owner(value),)
    if cls is functools.partial:
        return value.func, value.args, value.keywords
    if cls in (MethodType, staticmethod, classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if cls is property:
        return value.fget, value.fset, value.fdel
    if cls is FunctionType and not is_instrumented(value.__code__):  # else it reports its cells
        return value.__closure__ or ()
    return (value.__self__,) if cls in (BuiltinMethodType, MethodWrapperType) else ()
