"""Refuses a change to a carried list or dict that another of its names would not see.

A region carries a list by making a new one from its items. In Python there is still only one list,
so the copy is right only while neither it nor an alias is changed and the other then read.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shark_tk.errors import BadVariableError, Error, Location
from shark_tk.lang.state.recorder import Recorder, current


@dataclass(eq=False)
class Merge:
    """The copies that one region made at one moment, which have a source on each path."""

    time: int
    location: Location | None
    loop_start: int | None = None  # in a loop's body, whose second path is the previous trip


class Copy(NamedTuple):
    value: Any
    merge: Merge
    sources: list[Any]  # by path; None where the path has no such container


def note_copies(copies: Sequence[Any], sources: Sequence[Sequence[Any]]) -> None:
    """`sources` has, for each path, the container that each copy stands for there."""
    if (recorder := current.get()) is None or not copies:
        return
    if not recorder.copies:
        recorder.checks.append(functools.partial(_check_changes, recorder))
    merge = Merge(recorder.tick(), Location.of_caller())
    for copy, *origins in zip(copies, *sources, strict=True):
        if copy != () and id(copy) not in recorder.copies:
            recorder.history(copy)
            recorder.copies[id(copy)] = Copy(copy, merge, origins)


def note_next_trip(copies: Sequence[Any], sources: Sequence[Any]) -> None:
    """The copies that a loop's body began with stand for these on every trip but the first."""
    if (recorder := current.get()) is None:
        return
    for copy, source in zip(copies, sources, strict=True):
        if known := recorder.copies.get(id(copy)):
            known.merge.loop_start = recorder.spans[-1].start
            known.sources.append(source)


def note_identity_test(a: Any, b: Any) -> None:
    """`a is b` gave False."""
    recorder, location = current.get(), Location.of_caller()
    if recorder is None or not (id(a) in recorder.copies or id(b) in recorder.copies):
        return

    def check() -> Error | None:
        problem = (
            f"`is` cannot tell whether these are one {type(a).__name__}, since a traced loop or "
            "branch carries only the items. Keep a flag or an index that says which it is."
        )
        return BadVariableError(problem, location) if _may_alias(recorder, a, b) else None

    recorder.checks.append(check)


def may_change_inputs(recorder: Recorder, owners: Container[int]) -> bool:
    """Whether a copy was changed, and one was made of a container whose id is among `owners`."""
    copies = recorder.copies.values()
    is_changed = any(recorder.history(copy.value).writes for copy in copies)
    return is_changed and any(id(source) in owners for copy in copies for source in copy.sources)


def _check_changes(recorder: Recorder) -> Error | None:
    everything = (x for copy in recorder.copies.values() for x in (copy.value, *copy.sources))
    containers = {id(x): x for x in everything if type(x) in (list, dict)}.values()
    by_last_read = sorted(containers, key=lambda x: -recorder.history(x).last_read)
    for changed in containers:
        for write in recorder.history(changed).writes:
            for other in by_last_read:
                last_read = recorder.history(other).last_read
                if last_read < min((write.time, *write.loops)):
                    break
                born = _time_of(recorder, other) or recorder.age(other)
                # In a loop, a read that comes first also follows the previous trip's change.
                since = next((start for start in write.loops if born < start), write.time)
                is_stale = other is not changed and born < write.time and last_read > since
                if is_stale and _may_alias(recorder, changed, other):
                    return _refusal(recorder, changed, other, write.location)
    return None


def _refusal(recorder: Recorder, changed: Any, other: Any, location: Location | None) -> Error:
    copy = recorder.copies.get(id(changed)) or recorder.copies[id(other)]
    kind, where = type(changed).__name__, copy.merge.location
    return BadVariableError(
        f"this {kind} is changed here, and may be read through another name, which would not see "
        f"the change: the traced loop or branch{f' on line {where.line}' if where else ''} assigns "
        f"one of its names, and so carries a copy. Give each name a {kind} of its own, or assign "
        "only to its items there.",
        location,
    )


def _time_of(recorder: Recorder, value: Any) -> int:
    """When it was made, if it is a copy. Otherwise 0."""
    copy = recorder.copies.get(id(value))
    return copy.merge.time if copy else 0


def _may_alias(recorder: Recorder, a: Any, b: Any) -> bool:
    pending, seen = [(a, b)], set()
    while pending:
        a, b = pending.pop()
        if a is b and a is not None:
            return True
        if (id(a), id(b)) not in seen:
            seen.add((id(a), id(b)))
            pending += _earlier_pairs(recorder, a, b)
    return False


def _earlier_pairs(recorder: Recorder, a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """What the two could be, before the later of them was copied."""
    if _time_of(recorder, a) < _time_of(recorder, b):
        a, b = b, a
    copy, other = recorder.copies.get(id(a)), recorder.copies.get(id(b))
    if copy is None:
        return
    if other is not None and other.merge is copy.merge:
        yield from zip(copy.sources, other.sources, strict=True)
        return
    # What a trip makes is not what an earlier trip made, though tracing has one object for both.
    start = copy.merge.loop_start
    is_new = start is not None and recorder.age(b) >= start
    yield from ((source, b) for source in copy.sources[: 1 if is_new else None])
