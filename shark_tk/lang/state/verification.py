"""Decides whether a trace stands for its kernel's Python, and under which guards.

Where a traced loop or branch changes state that is then read, the kernel is traced again on the
side, once for each way that those changes could fall out. A cache gives one program every time.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from shark_tk.errors import BadVariableError, Error
from shark_tk.ir.core import Program, Region, Value
from shark_tk.ir.printer import print_program
from shark_tk.lang.state.aliases import may_change_inputs
from shark_tk.lang.state.guards import Guards
from shark_tk.lang.state.reachability import Reach
from shark_tk.lang.state.recorder import IrreversibleError, Recorder, Saved
from shark_tk.lang.state.storage import Address

_MAX_TRACES = 64  # on the side, for one kernel

# Traces the kernel under a recorder. `print` is silent if the flag is set.
Tracer: TypeAlias = Callable[[Recorder, bool], Program]
Choices: TypeAlias = dict[Hashable, int]


@dataclass
class Run:
    recorder: Recorder
    outcome: Program | BaseException
    refusal: Error | None = None  # for its use of Python state
    inputs: dict[Address, Saved] = field(default_factory=dict)

    def meaning(self) -> str:
        """Equal for runs that give equal programs, or equal errors."""
        if not isinstance(self.outcome, Program):
            return repr(self.outcome)
        _drop_unused(self.outcome.body, set())
        numbers: dict[str, int] = {}
        text = print_program(self.outcome)
        return re.sub(r"\$\d+", lambda x: f"${numbers.setdefault(x[0], len(numbers))}", text)


def verified_trace(tracer: Tracer) -> tuple[Program, Guards]:
    run = _verified(tracer, is_aside=False)
    if run.refusal is not None:
        raise run.refusal
    if not isinstance(run.outcome, Program):
        raise run.outcome
    if refusal := _next_launch_refusal(tracer, run):
        raise refusal
    guards = Guards(run.inputs.values())
    has_filled = any(len(cache) != size for cache, size in run.recorder.cache_sizes.values())
    if has_filled or not guards.is_current():
        guards = _settled(tracer, run) or guards
    return run.outcome, guards


def audit(tracer: Tracer) -> Run:
    """The same checks, on a trace that leaves no mark."""
    run = _verified(tracer, is_aside=True)
    if run.refusal is None and isinstance(run.outcome, BadVariableError):
        run.refusal = run.outcome
    elif run.refusal is None and isinstance(run.outcome, Program):
        run.refusal = _next_launch_refusal(tracer, run)
    run.recorder.roll_back()
    return run


def _settled(tracer: Tracer, first: Run) -> Guards | None:
    """The trace has changed its own inputs. If it only filled a cache, the next one has guards."""
    second = _verified(tracer, is_aside=True)
    guards = Guards(second.inputs.values())
    is_settled = guards.is_current()
    second.recorder.roll_back()
    is_same = second.refusal is None and second.meaning() == first.meaning()
    return guards if is_same and is_settled else None


def _next_launch_refusal(tracer: Tracer, first: Run) -> Error | None:
    """A region may change the kernel's own inputs. Then two launches are verified as one trace."""
    inputs: dict[int, dict[Hashable, Address]] = {}
    for owner, key in first.recorder.spans[0].inputs:
        inputs.setdefault(owner, {})[key] = owner, key
    suspects = [
        (region, effect)
        for region in first.recorder.regions
        for effect in region.effects()
        if effect.storage.overlapping(inputs.get(id(effect.storage.owner), {}))
    ]
    misses = [error for key, error in first.recorder.missed_keys.items() if key[0] in inputs]
    if not (suspects or misses or may_change_inputs(first.recorder, inputs)):
        return None

    def two_launches(recorder: Recorder, is_silent: bool) -> Program:
        tracer(recorder, is_silent)
        return tracer(recorder, is_silent)

    with _from_the_start(first):
        both = _verified(two_launches, is_aside=True)
        both.recorder.roll_back()
    if misses and isinstance(both.outcome, Program) and both.meaning() != first.meaning():
        return misses[0]  # a cache gives the same program on a hit
    if not suspects or (both.refusal is None and not isinstance(both.outcome, IrreversibleError)):
        return both.refusal
    region, effect = min(suspects, key=lambda x: x[0].innocence(x[1]))
    return region.refusal(effect, "the next launch reads it")


def _run(tracer: Tracer, choices: Choices | None, is_aside: bool) -> Run:
    recorder = Recorder(choices, is_aside)
    try:
        run = Run(recorder, tracer(recorder, is_aside))
    except (Exception, IrreversibleError) as error:
        run = Run(recorder, error)
    else:
        run.refusal = next(filter(None, (check() for check in recorder.checks)), None)
    span = recorder.spans[0]
    # A deferred read is guarded too, unless the trace changed it: its mere success may matter.
    unchanged = span.deferred - {x.storage.address for x in span.changes()}
    run.inputs = {x: span.before[x] for x in span.before if x in span.inputs or x in unchanged}
    return run


def _verified(tracer: Tracer, is_aside: bool) -> Run:
    first = _run(tracer, None, is_aside)
    contested = [region for region in first.recorder.regions if region.conflicts()]
    if first.refusal is not None or not contested:
        return first
    suspects: list[Hashable] = [
        region.site for region in contested if region.alternatives() is None
    ]
    if not suspects:
        with _from_the_start(first):
            if (found := _sites_that_matter(tracer, first)) is None:
                return first
        suspects = found
    regions = [x for x in contested if x.site in suspects] or contested
    pairs = [(region, conflict) for region in regions for conflict in region.conflicts()]
    region, conflict = min(pairs, key=lambda x: x[0].innocence(x[1].effect))
    storage = conflict.effect.storage
    has_tiles = Reach(storage.held(storage.load())).has_traced_values
    if isinstance(first.outcome, Error) and has_tiles:  # it says which tile has leaked
        first.refusal = first.outcome
    else:
        first.refusal = region.explain(conflict)
    return first


@contextlib.contextmanager
def _from_the_start(run: Run) -> Iterator[None]:
    changes = run.recorder.spans[0].changes()
    try:
        run.recorder.roll_back()
        yield
    finally:
        run.recorder.restore(changes)


def _sites_that_matter(tracer: Tracer, first: Run) -> list[Hashable] | None:
    """None if every path gives the same program. Otherwise the regions to blame, if any are."""
    meaning = first.meaning()
    pending: list[Choices] = [{}]
    is_exhaustive = True
    for count in itertools.count():
        if count == _MAX_TRACES and pending:
            pending, is_exhaustive = _sweeps(first), False
        if not pending:
            break
        choices = pending.pop()
        run = _run(tracer, choices, is_aside=True)
        run.recorder.roll_back()
        if run.refusal is not None or run.meaning() != meaning:
            return [site for site, choice in choices.items() if choice]
        first.inputs = run.inputs | first.inputs
        for region in run.recorder.regions:
            if not region.conflicts():
                continue
            if (alternatives := region.alternatives()) is None:
                return [region.site]
            if is_exhaustive and region.site not in choices:
                pending += [choices | {region.site: choice} for choice in alternatives]
                choices = choices | {region.site: 0}
    return None


def _sweeps(first: Run) -> list[Choices]:
    """For too many regions to combine in every way: each prefix and suffix of them.

    Those give every pair of regions all of its combinations.
    """
    contested = [region for region in first.recorder.regions if region.conflicts()]
    changes: list[tuple[Hashable, int]] = [
        (region.site, choice) for region in contested for choice in region.alternatives() or ()
    ]
    ends = range(len(changes))
    return [dict(changes[:end]) for end in ends] + [dict(changes[end:]) for end in ends]


def _drop_unused(region: Region, used: set[Value]) -> None:
    """Filling a cache can leave operations behind, as `int(B)` does."""
    used.update(region.yields)
    kept = []
    for op in reversed(region.ops):
        if not (op.kind.is_pure and op.results and used.isdisjoint(op.results)):
            used.update(op.operands)
            kept.append(op)
            for nested in op.regions:
                _drop_unused(nested, used)
    region.ops = kept[::-1]
