"""Native code that runs a grid, on the calling thread alone or with others beside it.

The grid is cut into equal *parts*. Each thread has the same range of them at every launch, so its
cache stays warm. When that is done it takes from the *tail*, if there is one, which no thread owns.
Then it steals from the far end of the others' ranges. The other threads are PyTorch's OpenMP team
if there is one, since two pools that spin slow each other. Otherwise they are our workers. One
launch at a time is shared, and the rest run alone meanwhile.
"""

import ctypes
from typing import Annotated, Any

from shark_tk.native import abi
from shark_tk.native.language import (
    Int32,
    Struct,
    Word,
    address,
    atomic_add,
    atomic_load,
    call,
    compare_exchange,
    exchange,
    exported,
    load_float_mode,
    native,
    on_stack,
    pause,
    prefetch,
    save_float_mode,
    shared,
    struct,
    ticks,
)

_MAX_THREADS = 256
MAX_PARTS = 1 << 16

_MICROSECOND = 3000  # in ticks, roughly
# The least work that pays for a thread: ours that is spinning, OpenMP's, and ours that is asleep.
_WARM_WORK, _TEAM_WORK, _COLD_WORK = 3 * _MICROSECOND // 2, 2 * _MICROSECOND, 20 * _MICROSECOND
# A launch this long is always shared, since even a busy machine costs it little.
LONG_WORK = 4000 * _MICROSECOND
# A thread claims about this much work at a time, but never under 1/_MAX_CLAIMS of its range.
_CLAIM_WORK, _MAX_CLAIMS, _MAX_MERGING_CLAIMS = 5 * _MICROSECOND, 128, 3
# With less than this for each thread, even looking for parts to steal costs more than it saves.
_STEALING_WORK = 20 * _MICROSECOND
# Parts this long are too coarse for stealing to even out. The last quarter of them, the grid's
# edge, is often shorter, and then it becomes the tail.
_COARSE_WORK, _EDGE_FRACTION = 300 * _MICROSECOND, 4
# A tail separates programs that share operands, so there is none if the edge's parts last took more
# than this share of the mean time.
_EVEN_PERCENT = 80
# A launch that runs alone times this fraction of its grid first, to find out if it is long.
_PROBES = 64
# A thread that waits spins, then lets others have its CPU, and then sleeps.
_SPINNING, _WAKEFUL = 20 * _MICROSECOND, 300 * _MICROSECOND
# When sharing loses more time than it saves, as on a crowded machine, launches run alone a while.
_ALLOWED_LOSS, _RELAPSE, _BACKOFF = 1000 * _MICROSECOND, 30_000 * _MICROSECOND, 4
_FIRST_PAUSE, _MAX_PAUSE = 4000 * _MICROSECOND, 1_000_000 * _MICROSECOND
_AFFINITY_AGE = 1000 * _MICROSECOND  # reading the mask is a system call

# A worker's states. AWAITED is WORKING, with the caller asleep until it is done.
_IDLE, _ASLEEP, _OFFERED, _WORKING, _AWAITED = range(5)
# MXCSR: round to nearest, trap nothing, and flush subnormals to zero, as IREE's own threads do.
_KERNEL_FLOAT_MODE = 0x9FC0
_MASK_BYTES = 1024
_CACHE_LINE = 64


@struct
class Workload(Struct):
    """A compiled kernel with one grid."""

    function: Word
    scratch_bytes: Word
    parts: Word
    has_loops: Word  # if so, a launch may be far longer than the last
    has_merges: Word  # if so, each call of the function ends by merging private copies
    ticks: Word  # how long its latest launch would have taken one thread
    least_ticks: Word  # the lesser of the latest two, since a thread may have lost its CPU in one
    is_shared: Word  # whether its latest launch was
    is_even: Word  # whether, when it was last shared, its edge was about as slow as the rest


@struct
class Job(Struct):
    """One launch."""

    function: Word
    scratch_bytes: Word
    state: abi.DispatchState
    first: Word  # the parts before this one have been run
    edge: Word  # the parts from this one on are timed apart
    edge_ticks: Word  # the time that all threads have spent on them
    end: Word  # the parts from this one on are the tail
    tail: Word  # what is left of that, in the form of `Seat.span`
    threads: Word
    team: Word  # the size of OpenMP's team, or 0 for our own workers
    claim: Word  # the parts that a thread takes at once
    max_claims: Word
    may_steal: Word
    has_leftovers: Word  # whether a thread has put its static share in its seat, unrun


@struct
class Seat(Struct):
    """One thread's place in the shared launch. The caller has the first."""

    state: Word  # a futex, for one of our workers
    job: Word
    span: Word  # the parts that are left: the first in the low half, and the end in the high
    parts_done: Word
    ticks: Word
    thread: Word
    number: Word
    padding: Annotated[Any, ctypes.c_char * (3 * _CACHE_LINE - 56)]  # so that no line has two seats


@struct
class CpuMask(Struct):
    bits: Annotated[Any, ctypes.c_char * _MASK_BYTES]


@struct
class OpenMp(Struct):
    """The functions of the OpenMP runtime, or zeros."""

    parallel: Word
    thread_number: Word
    team_size: Word
    max_threads: Word


@struct
class ThreadSettings(Struct):
    limit: Word
    is_chosen: Word  # whether the user set the limit. If not, OpenMP's own applies too.
    scratch_key: Word  # of each thread's scratch
    worker_name: Annotated[bytes, ctypes.c_char * 16]
    openmp: OpenMp


@struct
class ThreadPool(Struct):
    """Zeroing it gives a pool with no workers, as a forked child needs."""

    lock: Word
    workers: Word
    busy_at: Word  # the end of the latest launch that was long enough to share
    credit: Word  # at most 0: the time that sharing has lost, and not yet made up
    pause: Word
    paused_until: Word
    cpus: Word
    mask_read_at: Word
    mask: CpuMask
    seats: Annotated[Any, Seat * _MAX_THREADS]


@struct
class Scratch(Struct):
    """The head of a thread's scratch, which starts a cache line later."""

    size: Word


@struct
class FloatModes(Struct):
    callers: Int32
    kernels: Int32


settings, pool = shared(ThreadSettings), shared(ThreadPool)


@exported
def run_grid(workload: Workload, bindings: int, constants: int) -> int:
    """Runs a launch. Returns 0, with nothing run, if there is no memory for its scratch."""
    job, group = on_stack(Job), on_stack(abi.WorkgroupState)
    job.function, job.scratch_bytes = workload.function, workload.scratch_bytes
    job.state.count_x, job.state.count_y = workload.parts, 1
    job.max_claims = _MAX_MERGING_CLAIMS if workload.has_merges else _MAX_CLAIMS
    job.state.bindings, job.state.constants = bindings, constants
    if not find_scratch(group, workload.scratch_bytes):
        return 0
    if workload.parts == 1 or settings.limit == 1:
        run_parts(job, group, 0, workload.parts)
    else:
        schedule(workload, job, group)
    return 1


@native
def run_parts(job: Job, group: abi.WorkgroupState, first: int, end: int) -> None:
    """The float mode is set only here, since a thread that starts elsewhere would inherit it."""
    modes = on_stack(FloatModes)
    modes.kernels, group.id_x, group.id_y = _KERNEL_FLOAT_MODE, first, end
    save_float_mode(address(modes.callers))
    load_float_mode(address(modes.kernels))
    call(job.function, 0, job.state, group)
    load_float_mode(address(modes.callers))
    group.id_z_and_processor = 1  # the next call may use what this one has left in scratch


@native
def find_scratch(group: abi.WorkgroupState, size: int) -> int:
    """Each thread keeps the largest scratch that it has needed, until it ends."""
    group.id_z_and_processor = 0  # what the scratch holds is from another launch
    if size:
        block = abi.get_thread_local(settings.scratch_key)
        if not block or Scratch.from_address(block).size < size:
            abi.free(block)
            block = abi.aligned_alloc(_CACHE_LINE, size + _CACHE_LINE)
            abi.set_thread_local(settings.scratch_key, block)
            if not block:
                return 0
            Scratch.from_address(block).size = size
        group.local_memory, group.local_memory_size = block + _CACHE_LINE, size
    return 1


@native
def schedule(workload: Workload, job: Job, group: abi.WorkgroupState) -> None:
    """Runs alone for as long as sharing would not pay, or another launch has the threads."""
    parts, expected, least = workload.parts, workload.ticks, workload.least_ticks
    done, spent, whole, now = 0, 0, 0, ticks()
    while done < parts:
        is_paused = now < pool.paused_until and least < LONG_WORK
        job.threads = 1 if is_paused else min(threads_for(workload, expected, now), parts - done)
        if job.threads > 1 and compare_exchange(address(pool.lock), 0, 1):
            whole = share(workload, job, done, expected) if gather_threads(job, now) > 1 else 0
            exchange(address(pool.lock), 0)
            now = ticks()
            if whole:
                spent = whole
                break
        count = parts // _PROBES + 1 if not done or expected > LONG_WORK else parts
        start, end = now, min(done + count, parts)
        run_parts(job, group, done, end)
        now = ticks()
        spent += now - start
        if spent > _COLD_WORK:
            rest = (now - start) * (parts - end) // (end - done)
            expected, least = rest, min(rest, expected)
        done = end
    record(workload, spent, whole > 0)
    if spent > 2 * _WARM_WORK:
        pool.busy_at = now


@native
def record(workload: Workload, spent: int, is_shared: int) -> None:
    """A change to or from sharing moves data between caches, so a short launch's time is void."""
    if is_shared == workload.is_shared or spent > 2 * _COLD_WORK:
        workload.ticks, workload.least_ticks = spent, min(spent, workload.ticks)
    workload.is_shared = is_shared


@native
def threads_for(workload: Workload, work: int, now: int) -> int:
    """How many threads this much work pays for. Less will keep them, so that it does not waver."""
    own = _WARM_WORK if now - pool.busy_at < _WAKEFUL else _COLD_WORK
    least = _TEAM_WORK if settings.openmp.parallel else own
    threads = work // (least * 2 // 3 if workload.is_shared else least)
    return settings.limit if threads > 1 and workload.has_loops else min(threads, settings.limit)


@native
def gather_threads(job: Job, now: int) -> int:
    """Lowers `job.threads` to the number that can be had, and returns it."""
    if now - pool.mask_read_at > _AFFINITY_AGE:
        follow_affinity()
        pool.mask_read_at = now
    threads, job.team = min(min(job.threads, pool.cpus), _MAX_THREADS), 0
    if settings.openmp.parallel:
        # The team keeps its size, because OpenMP ends the threads that a smaller one leaves out.
        least = min(settings.limit, pool.cpus) if settings.is_chosen else 1
        job.team = max(call(settings.openmp.max_threads), least)
    job.threads = min(threads, job.team or start_workers(threads - 1) + 1)
    return job.threads


@native
def follow_affinity() -> None:
    """Gives our workers the caller's affinity mask."""
    mask = on_stack(CpuMask)
    if abi.get_affinity(0, _MASK_BYTES, mask):
        pool.cpus = _MAX_THREADS
    elif abi.memcmp(mask, pool.mask, _MASK_BYTES):
        abi.memcpy(pool.mask, mask, _MASK_BYTES)
        pool.cpus = abi.count_cpus(_MASK_BYTES, mask)
        for worker in range(pool.workers):
            abi.set_thread_affinity(pool.seats[worker + 1].thread, _MASK_BYTES, mask)


@native
def share(workload: Workload, job: Job, first: int, expected: int) -> int:
    """Runs the parts from `first` on. Returns the ticks that the whole grid would take alone."""
    start, threads, parts, caller = ticks(), job.threads, job.state.count_x, pool.seats[0]
    job.state.count_y = threads
    job.first, job.may_steal = first, expected > threads * _STEALING_WORK
    claims = min(expected // (threads * _CLAIM_WORK), job.max_claims) if job.may_steal else 1
    job.claim = (parts - first - 1) // (threads * claims) + 1
    is_coarse = expected > (parts - first) * _COARSE_WORK
    edge_parts = (parts - first) // _EDGE_FRACTION if is_coarse else 0
    job.edge, job.edge_ticks = parts - edge_parts, 0
    job.end = parts if workload.is_even else job.edge
    job.tail = job.end | parts << 32
    helped = share_statically(job) if job.team and not job.may_steal else share_by_seats(job)
    now = ticks()
    # A helper that took far longer than the whole launch should have had lost its CPU.
    settle(min(helped, 2 * expected + _COLD_WORK) - (now - start - caller.ticks), now)
    work = caller.ticks + helped
    workload.is_even = job.edge_ticks * 100 > work * edge_parts // (parts - first) * _EVEN_PERCENT
    # The others' times include moving the data to their caches, which makes short work look long.
    if work < LONG_WORK and caller.parts_done:
        work = caller.ticks * parts // caller.parts_done
    return max(work, 1)


@native
def share_by_seats(job: Job) -> int:
    """Returns the ticks for which the other threads worked."""
    helpers, helped = job.threads - 1, 0
    for number in range(job.threads):
        seat = pool.seats[number]
        seat.span, seat.job, seat.ticks = span_of(job, number, job.threads), job, 0
    if job.team:
        call(settings.openmp.parallel, join_as_team_member, job, job.team, 0)
        work_through(job, 0, job.threads)  # the team may have been smaller than was asked for
    else:
        for worker in range(helpers):
            offer(pool.seats[worker + 1])
        join(job, 0, 1)
        for worker in range(helpers):
            withdraw(pool.seats[worker + 1])
    for worker in range(helpers):
        helped += pool.seats[worker + 1].ticks
    return helped


@native
def share_statically(job: Job) -> int:
    """The same, as an estimate. It spares the seats, whose cache lines would pass between cores."""
    start, job.has_leftovers = ticks(), 0
    call(settings.openmp.parallel, run_static_share, job, job.team, 0)
    if job.has_leftovers:
        work_through(job, 0, job.threads)
    elapsed = ticks() - start
    return elapsed if elapsed > LONG_WORK else pool.seats[0].ticks * (job.threads - 1)


@native
def span_of(job: Job, number: int, threads: int) -> int:
    """One thread's parts, in the form of `Seat.span`."""
    count = job.end - job.first
    low, high = count * number // threads, count * (number + 1) // threads
    return (job.first + low) | (job.first + high) << 32


@native
def settle(saved: int, now: int) -> None:
    """Pauses sharing if it has lost too much time, and for longer if it did so just before."""
    pool.credit = min(pool.credit + saved + _WARM_WORK, 0)  # a near miss is no sign of a crowd
    if pool.credit < -_ALLOWED_LOSS:
        is_relapse = now - pool.paused_until < _RELAPSE
        pool.pause = min(pool.pause * _BACKOFF, _MAX_PAUSE) if is_relapse else _FIRST_PAUSE
        pool.credit, pool.paused_until = 0, now + pool.pause


@native
def join_as_team_member(job: Job) -> None:
    number = call(settings.openmp.thread_number)
    prefetch(pool.seats[number % _MAX_THREADS])
    prefetch(job)
    if number < job.threads:
        join(job, number, job.may_steal)


@native
def run_static_share(job: Job) -> None:
    prefetch(job.state.bindings)
    prefetch(job.state.constants)
    number, group = call(settings.openmp.thread_number), on_stack(abi.WorkgroupState)
    threads = min(call(settings.openmp.team_size), job.threads)
    if number < threads:
        span, start = span_of(job, number, threads), ticks()
        low, high = span & 0xFFFFFFFF, span >> 32
        if find_scratch(group, job.scratch_bytes):
            run_parts(job, group, low, high)
        else:
            pool.seats[number].span, job.has_leftovers = span, 1
        if not number:
            pool.seats[0].parts_done, pool.seats[0].ticks = high - low, ticks() - start


@native
def join(job: Job, own: int, may_steal: int) -> None:
    """Does one thread's work, and records it."""
    prefetch(job.state.bindings)  # each would be a wait for another core's cache, in turn
    prefetch(job.state.constants)
    start = ticks()
    count = work_through(job, own, job.threads if may_steal else 1)
    pool.seats[own].parts_done, pool.seats[own].ticks = count, ticks() - start if count else 0


@native
def work_through(job: Job, own: int, seats: int) -> int:
    """Runs what is left in its own seat, the tail and the next seats. Returns how many parts.

    A thread with no memory for scratch leaves them to the others.
    """
    group, count = on_stack(abi.WorkgroupState), 0
    for distance in range(seats if find_scratch(group, job.scratch_bytes) else 0):
        seat = pool.seats[(own + distance) % job.threads]
        count += run_span(job, group, address(seat.span), distance)
        if not distance and job.end < job.state.count_x:
            count += run_span(job, group, address(job.tail), 0)
    return count


@native
def run_span(job: Job, group: abi.WorkgroupState, place: int, from_end: int) -> int:
    """Claims and runs a span's parts until none is left. Returns how many it ran."""
    count = 0
    while True:
        span = atomic_load(place)
        low, high = span & 0xFFFFFFFF, span >> 32
        taken = min(job.claim, high - low)
        if not taken:
            break
        if compare_exchange(place, span, span - (taken << 32) if from_end else span + taken):
            first = high - taken if from_end else low
            at_edge = min(first + taken - job.edge, taken)
            start = ticks() if at_edge > 0 else 0
            run_parts(job, group, first, first + taken)
            if at_edge > 0:
                atomic_add(address(job.edge_ticks), (ticks() - start) * at_edge // taken)
            count += taken
    return count


@native
def start_workers(wanted: int) -> int:
    """Returns how many there are, which is fewer if the process can have no more threads."""
    while pool.workers < wanted:
        seat = pool.seats[pool.workers + 1]
        seat.number = pool.workers + 1
        if abi.start_thread(address(seat.thread), 0, serve, seat):
            break
        pool.workers += 1
    return pool.workers


@native
def serve(seat: Seat) -> None:
    """A worker's life."""
    abi.prctl(abi.PR_SET_NAME, settings.worker_name, 0, 0, 0)
    state = address(seat.state)
    while True:
        wait_while(state, _IDLE, _ASLEEP)
        if compare_exchange(state, _OFFERED, _WORKING):
            job = Job.from_address(seat.job)
            join(job, seat.number, job.may_steal)
            if exchange(state, _IDLE) == _AWAITED:
                abi.syscall(abi.SYS_FUTEX, state, abi.FUTEX_WAKE, 1)


@native
def offer(seat: Seat) -> None:
    if exchange(address(seat.state), _OFFERED) == _ASLEEP:
        abi.syscall(abi.SYS_FUTEX, address(seat.state), abi.FUTEX_WAKE, 1)


@native
def withdraw(seat: Seat) -> None:
    """Waits for the worker only if it has started. One that is late misses the launch."""
    if not compare_exchange(address(seat.state), _OFFERED, _IDLE):
        wait_while(address(seat.state), _WORKING, _AWAITED)


@native
def wait_while(state: int, value: int, asleep: int) -> None:
    """Waits until the state changes. It is `asleep` while the thread needs a wake-up call."""
    start = ticks()
    while atomic_load(state) == value:
        waited = ticks() - start
        if waited < _SPINNING:
            pause()
        elif waited < _WAKEFUL:
            abi.yield_cpu()
        elif compare_exchange(state, value, asleep):
            while atomic_load(state) == asleep:
                abi.syscall(abi.SYS_FUTEX, state, abi.FUTEX_WAIT, asleep, 0)
            return
