"""Streams. A gate holds their work back, so that no test depends on how long it takes."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.runtime.devices import cpu as cpu_devices
from shark_tk.runtime.devices import threads, timelines
from tests.launching import M, N, copy, ramp, run_python, scaled


@tk.gen.thread(M)
def step(x: tkl.KernelBuffer[M, N, tkl.i32], digit: tkl.i32):
    """Any other order of launches gives another result."""
    x[tkl.program_id(0), :] = x[tkl.program_id(0), :] * 3 + digit


def stepped(digits, start=0):
    for digit in digits:
        start = (start * 3 + digit + 2**31) % 2**32 - 2**31
    return start


@pytest.fixture(params=["cpu", "gpu"])
def queueing(request):
    """A device whose driver queues work. local-sync runs it at once."""
    return request.getfixturevalue(request.param)


class Gate:
    """Until it opens, nothing runs that reads `array`, or that follows such a launch."""

    def __init__(self, array):
        self._device = device = array.device
        connection = cpu_devices.pool(0, 1) if device.kind == "cpu" else device._connect()
        self._timeline = timelines.Timeline(None)
        self._timeline._semaphore = connection.hal.create_semaphore(0)
        self._timeline._connection = connection
        self._timeline._submitted = 1
        self._timeline._pending.append((1, None))
        array._memory.note_use((self._timeline, 1), writing=True)

    def open(self):
        if not self._timeline._semaphore.query():
            self._timeline._semaphore.signal(1)

    def fail(self, message):
        if self._device.kind == "cuda":
            pytest.skip("a failure ends a CUDA device for the whole process")
        self._timeline._semaphore.fail(message)
        self._timeline.is_retired = True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if not self._timeline.is_retired:
            self.open()


def test_a_chain_returns_before_it_runs_and_holds_its_arrays(queueing):
    x, stream = tk.asarray(ramp(64, 64), queueing), queueing.create_stream()
    with Gate(x), stream:
        held = []
        for _ in range(10):
            held.append(weakref.ref(x._memory))
            x = scaled(x)
        gc.collect()
        assert stream._latest._semaphore.query() == 0
        assert all(reference() for reference in held)
    stream.sync()
    assert_array_equal(x.numpy(), 1024 * ramp(64, 64))
    assert not any(reference() for reference in held)


def test_numpy_arrays_are_held_when_the_stream_is_dropped_too(cpu):
    first, y = tk.asarray(ramp(1, 1)), np.zeros((512, 512), np.float32)
    with Gate(first), cpu.create_stream():
        scaled(first)
        copy(scaled(ramp(512, 512)), y)
        gc.collect()
        litter = [np.full((512, 512), -1, np.float32) for _ in range(4)]
        assert not y.any()
    cpu.sync()
    assert_array_equal(y, 2 * ramp(512, 512))
    assert all((array == -1).all() for array in litter)


@pytest.mark.parametrize(
    "read",
    [
        tk.Array.numpy,
        np.asarray,
        lambda y: np.from_dlpack(y, device="cpu"),
        lambda y: tk.asarray(y, "cpu").numpy(),
        lambda y: scaled(y, 1).numpy(),
    ],
)
def test_a_read_waits_for_pending_writes(queueing, read):
    x, y = tk.asarray(ramp(8, 8), queueing), tk.asarray(np.zeros((8, 8), np.float32), queueing)
    scaled(x)
    with Gate(x) as gate:
        with queueing.create_stream():
            copy(x, y)
        opener = threading.Timer(0.05, gate.open)
        opener.start()
        seen = np.array(read(y))
        opener.join()
    assert_array_equal(seen, ramp(8, 8))


def test_a_stream_follows_anothers_reads_and_writes(queueing):
    first, second = queueing.create_stream(), queueing.create_stream()
    blocker, x = tk.asarray(ramp(1, 1), queueing), tk.asarray(ramp(4, 4), queueing)
    ones = tk.asarray(np.ones((4, 4), np.float32), queueing)
    with Gate(blocker):
        with first:
            scaled(blocker)
            y = scaled(x)
        with second:
            copy(ones, x)  # only once the first has read it
            z = scaled(y)
    second.sync()
    assert_array_equal(z.numpy(), 4 * ramp(4, 4))
    assert_array_equal(x.numpy(), 1)


def test_two_streams_and_eight_threads(device):
    def launch_many(number):
        x = tk.asarray(np.full((3, 5), number, np.int32), device)
        start.wait()
        with tk.gen.LaunchContext(stream=streams[number % 2]):
            for digit in range(100):
                step(x, digit)
        streams[number % 2].sync()
        return x.numpy()

    streams, start = [device.create_stream() for _ in range(2)], threading.Barrier(8, timeout=120)
    with ThreadPoolExecutor(8) as pool:
        for number, result in enumerate(pool.map(launch_many, range(8))):
            assert_array_equal(result, stepped(range(100), number))


def test_two_streams_run_one_kernel_of_constant_size(queueing):
    """IREE then records its commands once, and both streams replay them."""

    @tk.gen.thread(64)
    def increment(x: tkl.KernelBuffer[64, 256, tkl.f32]):
        x[tkl.program_id(0), :] = x[tkl.program_id(0), :] + 1

    arrays = {queueing.create_stream(): tk.asarray(ramp(64, 256), queueing) for _ in range(2)}
    for stream, x in list(arrays.items()) * 100:
        with stream:
            increment(x)
    for x in arrays.values():
        assert_array_equal(x.numpy(), ramp(64, 256) + 100)


def test_benchmark_waits_for_the_current_stream(cpu):
    with cpu.create_stream() as stream:
        x = ramp(512, 512)
        tk.benchmark(lambda: scaled(x), seconds=0)
    assert stream._latest not in timelines._busy


def test_a_launch_that_copies_keeps_its_place_in_the_order(device):
    x, seen = tk.asarray(np.zeros((2, 2), np.int32), device), np.zeros((2, 4), np.int32)
    with device.create_stream() as stream:
        for digit in range(50):
            step(x, digit)
        copy(x, seen[:, ::2])
        step(x, 1)
        with tk.gen.DebugLaunchContext():
            step(x, 2)
        step(x, 3)
    stream.sync()
    assert seen.tolist() == [[stepped(range(50)), 0] * 2] * 2
    assert_array_equal(x.numpy(), stepped([*range(50), 1, 2, 3]))


def test_a_stream_spans_pools_of_workers(cpu, monkeypatch):
    x = np.zeros((64, 64), np.int32)
    with cpu.create_stream() as stream:
        for digit in range(200):
            monkeypatch.setattr(threads, "_count", 1 + digit % 2)
            step(x, digit)
    stream.sync()
    assert_array_equal(x, stepped(range(200)))


def test_an_empty_launch_does_not_stall_the_stream(device):
    @tk.gen.thread(1)
    def idle(x: tkl.InputBuffer[M, N, tkl.f32]):
        pass

    with device.create_stream() as stream:
        idle(tk.asarray(ramp(1, 1), device))
        shapes = [scaled(tk.asarray(ramp(*shape), device)).shape for shape in [(0, 2), (2, 0)]]
    stream.sync()
    assert shapes == [(0, 2), (2, 0)]


@pytest.mark.parametrize("sync", [lambda x: x.sync(), lambda x: x.device.sync(), tk.Stream.close])
def test_a_failure_surfaces_at_sync_once(queueing, sync):
    x, other = tk.asarray(ramp(2, 2), queueing), tk.asarray(ramp(2, 2), queueing)
    with Gate(x) as gate, queueing.create_stream() as stream:
        y = scaled(x)
        gate.fail("the device was unplugged")
        with pytest.raises(tk.DeviceError, match="failed"):
            y.numpy()
        scaled(y)
    with pytest.raises(tk.DeviceError, match=f"a launch on a stream of {queueing} failed"):
        sync(stream)
    sync(stream)
    with queueing.create_stream() if stream.closed else stream:
        assert_array_equal(scaled(other).numpy(), 2 * ramp(2, 2))


@pytest.mark.parametrize("is_own", [True, False])
def test_a_failure_that_is_noticed_while_queueing_waits_for_sync(queueing, is_own, monkeypatch):
    x, y = (tk.asarray(np.zeros((1, 1), np.int32), queueing) for _ in range(2))
    with Gate(x) as gate, queueing.create_stream() as first:
        step(x, 1)
        gate.fail("the device was unplugged")
    with pytest.raises(RuntimeError):
        first._latest._semaphore.wait(1)  # IREE now knows, but the stream does not
    second = first if is_own else queueing.create_stream()
    with monkeypatch.context() as patch, second:
        patch.setattr(timelines.Timeline, "_advance", lambda *_: None)
        step(x, 1)
    for stream in {first, second}:
        with pytest.raises(tk.DeviceError, match=r"did not run: the device was unplugged$"):
            stream.sync()
    with second:
        step(y, 5)
    assert y.item() == 5


def test_a_failure_in_a_worker_stops_the_launches_after_it(cpu, monkeypatch):
    size = 3 << 18  # 3 MiB of scratch, which the smallest pool does not have

    @tk.gen.thread(2)
    def doubled(x: tkl.KernelBuffer[2, size], times: tkl.index):
        row = x[tkl.program_id(0), :]
        for _ in range(times):
            row = row + row
        x[tkl.program_id(0), :] = row

    pool, x = cpu_devices.pool, np.zeros((1, 1), np.int32)
    monkeypatch.setattr(cpu_devices, "pool", lambda scratch, workers: pool(0, workers))
    with cpu.create_stream() as stream:
        step(x, 1)
        doubled(ramp(2, size), 1)
        step(x, 1)
        with pytest.raises(tk.DeviceError, match="those after it did not run"):
            stream.sync()
        step(x, 2)
    stream.sync()
    assert x.item() == stepped([1, 2])


def test_a_closed_stream_is_refused(device):
    x = tk.asarray(np.ones((1, 1), np.int32), device)
    with device.create_stream() as stream:
        step(x, 1)
        stream.close()
        with pytest.raises(tk.DeviceError, match="is closed"):
            step(x, 1)
    with tk.gen.LaunchContext(stream=stream), pytest.raises(tk.DeviceError, match="is closed"):
        step(x, 1)
    stream.close()
    assert x.numpy().item() == 4


def test_a_stream_belongs_to_one_device(toy, cpu):
    stream = toy.create_stream()
    for misuse in cpu.sync, lambda x: tk.gen.LaunchContext(device=cpu, stream=x):
        with pytest.raises(tk.DeviceError, match="belongs to toy:0, not to cpu"):
            misuse(stream)
        with pytest.raises(tk.Error, match="must come from"):
            misuse(0)
    stream.close()
    with stream, tk.gen.LaunchContext(device=cpu):  # another device does not inherit it
        assert scaled(ramp(1, 2)).tolist() == [[0, 2]]


def test_a_stream_can_be_made_from_a_devices_name():
    with tk.Stream("cpu") as stream:
        assert scaled(tk.asarray(ramp(1, 2))).numpy().tolist() == [[0, 2]]
    assert stream.device is tk.Device("cpu")
    for device in None, "cuda:99":
        with pytest.raises(tk.Error, match=r"a device is|not present"):
            tk.Stream(device)


def test_exiting_with_work_queued(tmp_path):
    source = """
        import shark_tk as tk
        from tests.launching import ramp, scaled

        for device in tk.devices():
            x = tk.asarray(ramp(256, 256), device)
            with device.create_stream():
                for _ in range(20):
                    x = scaled(x)
        print("queued")
    """
    assert run_python(tmp_path, source) == "queued"


@pytest.mark.thorough
@pytest.mark.parametrize(("place", "launches"), [("cpu", 100_000), ("gpu", 3_000)])
def test_memory_stays_flat(place, launches, request, tmp_path):
    kind = request.getfixturevalue(place).kind
    width = (16 << 20) // launches  # so that all the outputs would take 64 MiB
    source = f"""
        import psutil
        import shark_tk as tk
        from shark_tk.runtime.devices import timelines
        from tests.launching import ramp, scaled

        timelines.MAX_PENDING = 64  # so that a full queue is small beside a leak

        def resident_after(x, count):
            for _ in range(count):
                x = scaled(x, -1)
            return x, psutil.Process().memory_info().rss

        with tk.Device("{kind}").create_stream():
            x, before = resident_after(tk.asarray(ramp(1, {width}), "{kind}"), 500)
            x, after = resident_after(x, {launches})
        print((x.numpy() == ramp(1, {width})).all(), after - before)
    """
    is_right, growth = run_python(tmp_path, source).split()
    assert is_right == "True"
    assert int(growth) < 8 << 20
