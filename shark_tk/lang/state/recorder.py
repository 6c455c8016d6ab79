"""Records which Python state a trace reads and changes, and which of its reads matter.

A read whose value is only stored again, as in `calls += 1` or `log.append(calls)`, is *deferred*.
It is *committed*, and becomes an input of the trace, once the place that it was stored in is read
for any other purpose. So a counter or a log is no input until something depends on it.

Each object has a *birth time* on the recorder's clock. A loop or a branch can have a side effect
only on an object that was born before it began.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from shark_tk.errors import Error, Location
from shark_tk.lang.state.provenance import is_instrumented
from shark_tk.lang.state.reachability import ReachableState, is_stateless
from shark_tk.lang.state.storage import (
    WHOLE,
    Address,
    ArrayBytes,
    IteratorPosition,
    Storage,
    is_same,
    memory_owner,
)

Analysis = TypeVar("Analysis")

BEFORE_TRACE = 0  # the birth time of every object that existed before the trace

active_recorder: ContextVar[Recorder | None] = ContextVar("shark_tk recorder", default=None)


class SavedState(NamedTuple):
    storage: Storage
    state: Any


@dataclass(eq=False)
class TraceSegment:
    """A part of a trace: all of it, one arm of a branch, or one pass over a loop's body."""

    start: int
    repeats: bool = False  # whether it is a loop's body
    site: tuple[Hashable, ...] = ()  # identifies its loop or branch across traces of the kernel
    regions: Counter[int | None] = field(default_factory=Counter)  # how many so far, by line
    # The first state seen of each storage that predates the segment and is touched in it.
    before: dict[Address, SavedState] = field(default_factory=dict)
    overwritten: set[Address] = field(default_factory=set)  # a later read of these is not an input
    inputs: dict[Address, Location | None] = field(default_factory=dict)  # committed reads
    deferred_inputs: set[Address] = field(default_factory=set)
    written_at: dict[int, Location | None] = field(default_factory=dict)  # by the owner's id

    def changes(self) -> list[SavedState]:
        """Each storage that has changed in this segment, with its present state."""
        states = (SavedState(x.storage, x.storage.load()) for x in self.before.values())
        return [x for x in states if not is_same(x.state, self.before[x.storage.address].state)]


@dataclass(eq=False)
class SideEffect:
    """A change under a traced loop or branch that the region does not carry."""

    storage: Storage
    location: Location | None
    read_at: Location | None = None
    is_read: bool = False


@dataclass(eq=False, slots=True)
class DeferredReads:
    """A node of the dataflow graph: one read of a storage, or all the reads of one statement.

    Committing a node commits its dependencies too.
    """

    dependencies: list[DeferredReads] = field(default_factory=list)
    storage: Storage | None = None
    segments: Iterable[TraceSegment] = ()  # those for which this read is an input
    effects: Iterable[SideEffect] = ()
    time: int = 0
    is_committed: bool = False
    is_in_place: bool = False  # the statement mutates an object, as `+=` does a list


# Where an access puts its reads: with those of its statement, or with None, committed at once.
Deferred: TypeAlias = DeferredReads | None


class Mutation(NamedTuple):
    """A write to a list or a dict, kept for the check of aliases."""

    time: int
    loops: tuple[int, ...]  # the start time of each enclosing loop, outermost first
    location: Location | None


@dataclass(eq=False)
class ObjectHistory:
    """The writes to one object. The tables are keyed by storage key."""

    dependencies: dict[Hashable, list[DeferredReads]] = field(default_factory=dict)
    effects: dict[Hashable, list[SideEffect]] = field(default_factory=dict)
    mutations: list[Mutation] = field(default_factory=list)
    last_read: int = 0


class IrreversibleError(BaseException):
    """A dry run would advance one of the user's iterators, which cannot be rolled back.

    It is a BaseException so that the user's `except Exception` cannot swallow it.
    """


class Recorder:
    """The log of one trace."""

    def __init__(
        self, choices: Mapping[Hashable, int] | None = None, is_dry_run: bool = False
    ) -> None:
        """`choices` says, for the site of each region, which path's side effects survive it.

        With no choices, the side effects of every path are kept. A region that they omit keeps
        those of its first path.
        """
        self.choices, self.is_dry_run = choices, is_dry_run
        self.checks: list[Callable[[], Error | None]] = []  # run when the trace has ended
        self.uncarried: set[Address] = set()  # outer counters that regions leave to Python
        self.cache_sizes: dict[int, tuple[dict[Any, Any], int]] = {}  # each cache's first size
        self.arguments: Deferred = None  # the reads for the call that is starting
        self.root: types.FrameType | None = None  # the frame that is calling the kernel
        self.is_partial = True  # whether it records one loop or branch, in a debugger's dry run
        self.time = BEFORE_TRACE + 1
        self.segments = [TraceSegment(self.time)]
        # Birth times by id. Each object is kept too, so that its id is not reused.
        self._births: dict[int, tuple[int, Any]] = {}
        self._histories: dict[int, ObjectHistory] = defaultdict(ObjectHistory)
        self._analyses: dict[type, Any] = {}
        # Other threads change state too, so only what the kernel wrote is ever put back.
        self._written: dict[int, set[Hashable]] = {}  # storage keys, by the owner's id
        # For each opaque call that may still be running, the states from before it began.
        self._exposed: dict[object, list[SavedState]] = {}

    def analysis(self, cls: type[Analysis]) -> Analysis:
        """This trace's one instance of `cls`, in which a check keeps its own records."""
        if cls not in self._analyses:
            self._analyses[cls] = cls()
        found: Analysis = self._analyses[cls]
        return found

    @contextlib.contextmanager
    def segment(self, site: tuple[Hashable, ...], *, repeats: bool) -> Iterator[TraceSegment]:
        self.segments.append(TraceSegment(self.tick(), repeats, site))
        try:
            yield self.segments[-1]
        finally:
            self.segments.pop()

    def tick(self) -> int:
        self.time += 1
        return self.time

    def birth_time(self, value: Any) -> int:
        """A time at which the object already existed. One not seen before is born now."""
        self.note_birth(value)
        known = self._births.get(id(value))  # a stateless value has none
        return self.time if known is None else known[0]

    def note_birth(self, value: Any, born: int | None = None) -> None:
        """Give an object and its immutable parts a birth time, by default now, if it has none."""
        if id(value) in self._births or is_stateless(value):
            return
        born = self.time if born is None else born
        is_namespace = issubclass(type(value), type | types.ModuleType)
        self._births[id(value)] = BEFORE_TRACE if is_namespace else born, value
        for part in _immutable_parts(value):
            self.note_birth(part, born)

    def is_private(self, cell: types.CellType) -> bool:
        """Whether a read of a variable needs no record: it is this segment's, with no history."""
        known = self._births.get(id(cell))
        is_new = known is not None and known[0] >= self.segments[-1].start
        return is_new and id(cell) not in self._histories

    def is_inherited(self, storage: Storage) -> bool:
        """Whether a storage is from before the trace, and has not been overwritten since."""
        is_set = any(storage.address in segment.overwritten for segment in self.segments)
        return self.birth_time(storage.owner) == BEFORE_TRACE and not is_set

    def history(self, owner: Any) -> ObjectHistory:
        self.note_birth(owner)
        return self._histories[id(owner)]

    def save(self, storage: Storage) -> list[TraceSegment]:
        """Save a storage's state before it can change. Returns the segments that it predates."""
        born = self.birth_time(storage.owner)
        segments = [segment for segment in self.segments if born < segment.start]
        if new := [segment for segment in segments if storage.address not in segment.before]:
            is_outer = new[0] is self.segments[0]
            if self.is_dry_run and is_outer and isinstance(storage, IteratorPosition):
                self._check_advance()
            saved = SavedState(storage, storage.load())
            for segment in new:
                segment.before[storage.address] = self._at_start(segment, saved)
            for value in storage.referents(saved.state):
                self.note_birth(value, new[0].start - 1)
        return segments

    def _at_start(self, segment: TraceSegment, now: SavedState) -> SavedState:
        """A storage's state when the segment began.

        An item may first be seen after its whole container has been changed. Its state then comes
        from the container's saved contents.
        """
        storage = now.storage
        whole = segment.before.get((id(storage.owner), WHOLE))
        if whole is None or WHOLE not in self._written.get(id(storage.owner), ()):
            return now
        return SavedState(storage, storage.state_within(whole.state))

    def _check_advance(self) -> None:
        """Stop a dry run that is about to advance an iterator from before the trace.

        A whole-kernel run goes on if it is under a traced region. The advance is then a side
        effect, which is refused if the items matter.
        """
        if self.is_partial or len(self.segments) == 1:
            raise IrreversibleError

    def read(self, storage: Storage, deferred: Deferred = None) -> None:
        """Record a read. It joins `deferred` if that is given, and is otherwise committed."""
        if (read := self._read(storage)) is None:
            return
        if deferred is None or deferred.is_committed:
            self.commit(read)
        else:
            deferred.dependencies.append(read)
            for segment in read.segments:
                segment.deferred_inputs.add(storage.address)

    def update(self, storage: Storage, deferred: Deferred = None) -> None:
        """Record a write whose value depends on the old state and on the `deferred` reads."""
        self._note_dependencies(storage, [self._read(storage), deferred], replaces=True)
        self.note_written(storage)

    def overwrite(self, storage: Storage, deferred: Deferred = None) -> None:
        """Record a write whose value depends only on the `deferred` reads."""
        is_old = bool(self.save(storage))
        if is_old:
            self.segments[-1].overwritten.add(storage.address)
        # Under a traced branch, the old state may survive.
        is_certain = not is_old or len(self.segments) == 1
        reads = [deferred] if deferred and deferred.dependencies else []
        self._note_dependencies(storage, reads, replaces=is_certain)
        self.note_written(storage)

    def read_all(
        self, reach: ReachableState, deferred: Deferred = None, *, may_write: bool = False
    ) -> Callable[[], None]:
        """Record a call of opaque code, which could touch all of `reach`.

        Call the result once that code has run, to note what it did write. If nothing calls it,
        `has_written` does so later.
        """
        for step in reach.steps:
            if isinstance(step, Storage):
                self.save(step)
            else:
                born = BEFORE_TRACE if step.holder is None else self.birth_time(step.holder)
                self.note_birth(step.value, born)
        for cache in reach.caches:
            self.cache_sizes.setdefault(id(cache), (cache, len(cache)))
        for storage in reach.read:
            self.read(storage, deferred)
        for storage in [*reach.updated, *(reach.read if may_write else ())]:
            self._note_dependencies(storage, [self._read(storage), deferred], replaces=True)
        exposed = [*reach.updated, *(reach.read if may_write or reach.has_user_code else ())]
        outside = (x for x in exposed if self.birth_time(x.owner) == BEFORE_TRACE)
        self._exposed[reach] = [SavedState(x, x.load()) for x in outside]
        return functools.partial(self._detect_writes, reach)

    def _detect_writes(self, reach: object) -> None:
        for storage, state in self._exposed.pop(reach, ()):
            if not storage.matches(state):
                self.note_written(storage)

    def note_written(self, storage: Storage) -> None:
        self._written.setdefault(id(storage.owner), set()).add(storage.key)

    def has_written(self, owner: Any) -> bool:
        """Whether the kernel has changed some part of an object."""
        for reach in list(self._exposed):
            self._detect_writes(reach)
        return id(owner) in self._written or self.birth_time(owner) != BEFORE_TRACE

    def restore(self, states: Iterable[SavedState]) -> None:
        for storage, state in states:
            if storage.is_restorable and self._is_own(storage) and not storage.matches(state):
                storage.store(state)

    def roll_back(self) -> None:
        """Undo every change that the trace made."""
        self.restore(reversed(self.segments[0].before.values()))

    def _is_own(self, storage: Storage) -> bool:
        """Whether the kernel, as opposed to another thread, may have changed this storage."""
        if not self.has_written(storage.owner):
            return False
        keys = self._written.get(id(storage.owner))
        is_overlapped = keys is None or WHOLE in keys or isinstance(storage, ArrayBytes)
        return is_overlapped or storage.key in (keys or ())

    def commit(self, deferred: Deferred) -> None:
        """Make deferred reads, and all that they depend on, inputs of the trace."""
        pending = [deferred] if deferred else []
        while pending:
            deferred = pending.pop()
            if deferred.is_committed:
                continue
            deferred.is_committed = True
            pending += deferred.dependencies
            if deferred.storage is not None:
                self._commit_read(deferred, deferred.storage)

    def commit_dependencies(self, storage: Storage) -> None:
        """Commit what a storage's value depends on, since a loop or branch carries that value."""
        self.save(storage)
        if history := self._histories.get(id(storage.owner)):
            for dependencies in storage.overlapping(history.dependencies):
                self.commit(DeferredReads(dependencies))

    def _commit_read(self, read: DeferredReads, storage: Storage) -> None:
        for segment in read.segments:
            if storage.address not in segment.inputs:
                segment.inputs[storage.address] = Location.of_caller() if segment.repeats else None
        for effect in read.effects:
            if not effect.is_read:
                effect.is_read, effect.read_at = True, Location.of_caller()
        if history := self._histories.get(id(storage.owner)):
            history.last_read = max(history.last_read, read.time)

    def _read(self, storage: Storage) -> Deferred:
        """An uncommitted read, or None if the storage is too new for the read to matter."""
        segments, history = self.save(storage), self._histories.get(id(storage.owner))
        if not segments and history is None:
            return None
        whole = id(storage.owner), WHOLE
        for depth in range(len(segments) - 1, -1, -1):
            if not segments[depth].overwritten.isdisjoint((storage.address, whole)):
                segments = segments[depth + 1 :]
                break
        read = DeferredReads([], storage, segments, time=self.tick())
        if history is not None:
            dependencies = storage.overlapping(history.dependencies)
            read.dependencies = [x for reads in dependencies for x in reads if not x.is_committed]
            read.effects = [x for found in storage.overlapping(history.effects) for x in found]
        return read

    def _note_dependencies(
        self, storage: Storage, reads: Sequence[Deferred], *, replaces: bool
    ) -> None:
        """Record that a storage's new value depends on `reads`, and perhaps on earlier ones too."""
        owner = storage.owner
        if storage.is_variable and not any(reads) and self.is_private(owner):
            return
        history = self.history(owner)
        earlier = [] if replaces else history.dependencies.get(storage.key, [])
        pending = [x for x in (*earlier, *reads) if x is not None and not x.is_committed]
        history.dependencies[storage.key] = pending
        location = Location.of_caller()
        for segment in self.segments[1:]:
            segment.written_at[id(owner)] = location
        if type(owner) in (list, dict):
            loops = tuple(segment.start for segment in self.segments if segment.repeats)
            history.mutations.append(Mutation(self.tick(), loops, location))


def _immutable_parts(value: Any) -> Iterable[Any]:
    """The objects that a value has referred to since it was made, and so are at least as old."""
    cls = type(value)
    if issubclass(cls, tuple | frozenset):
        return (tuple if issubclass(cls, tuple) else frozenset).__iter__(value)
    if issubclass(cls, np.ndarray | np.void):
        return (memory_owner(value),)
    if cls is functools.partial:
        return value.func, value.args, value.keywords
    if cls in (types.MethodType, staticmethod, classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if cls is property:
        return value.fget, value.fset, value.fdel
    # An instrumented function reports its own cells as it runs.
    if cls is types.FunctionType and not is_instrumented(value.__code__):
        return value.__closure__ or ()
    return (value.__self__,) if cls in (types.BuiltinMethodType, types.MethodWrapperType) else ()
