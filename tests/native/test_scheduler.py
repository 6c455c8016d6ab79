"""Grids on the native path's threads: ours and PyTorch's."""

import numpy as np
import pytest

from shark_tk.native import loader
from shark_tk.runtime.devices import cgroups, threads
from tests.launching import run_python
from tests.runtime.processes import script

pytestmark = [
    pytest.mark.skipif(not loader.is_supported(), reason="has no native path"),
    pytest.mark.skipif(threads.available_cpus() < 2, reason="needs two CPUs"),
]
each_pool = pytest.mark.parametrize(
    "pool", ["ours", pytest.param("openmp", marks=pytest.mark.thorough)]
)

# `visit(programs, steps)` checks that each program runs once. Their lengths are uneven.
_TOOLS = """
import pathlib
from concurrent.futures import ThreadPoolExecutor
from shark_tk.native import scheduler
from shark_tk.runtime.devices import threads

if sys.argv[1] == "openmp":
    import torch
    torch.ones(1 << 20).exp()

@tk.gen.thread(N)
def count(
    visits: tkl.KernelBuffer[N, tkl.i64], sums: tkl.OutputBuffer[N, 64, tkl.i64], steps: tkl.index
):
    i = tkl.program_id(0)
    total = tkl.arange(64) * 0
    for step in range(steps * (i % 3)):
        total = tkl.maximum(total, step)
        total += 1
    sums[i] = total
    tkl.atomic_add(visits, (i,), 1)

def visit(programs=1000, steps=2000):
    visits, sums = np.zeros(programs, np.int64), np.empty((programs, 64), np.int64)
    count(visits, sums, steps)
    assert (visits == 1).all() and (sums.T == np.arange(programs) % 3 * steps).all()

def tasks():
    folders = pathlib.Path("/proc/self/task").iterdir()
    return {int(x.name): (x / "comm").read_text().strip() for x in folders}

def workers():
    return [task for task, name in tasks().items() if name == "shark_tk-worker"]

def is_helped():
    for _ in range(200):
        scheduler.pool.seats[1].parts_done = 0
        visit()
        if scheduler.pool.seats[1].parts_done:
            return True
    return False
"""


def run(folder, pool, body, **environment):
    return run_python(folder, script(_TOOLS) + script(body)[len(script("")) :], pool, **environment)


@each_pool
def test_every_program_runs_once_on_any_number_of_threads(tmp_path, pool):
    body = """
        visit()
        threads.available_cpus = lambda: 7
        scheduler.pool.cpus, scheduler.pool.mask_read_at = 7, 1 << 62
        for limit in 7, 3, 2, 1:
            tk.set_num_threads(limit)
            for programs in 1, 2, 3, 7, 64, 1001, 70_001:
                for steps in 0, 20, 100_000 // programs, 0, 1:
                    visit(programs, steps)
            for programs in 5, 5, 17, 17:  # long enough to have a tail
                visit(programs, 500_000)
        print(len(workers()))
    """
    assert run(tmp_path, pool, body) == ("6" if pool == "ours" else "0")


def test_coarse_programs_run_once_with_a_tail_and_without(tmp_path):
    body = """
        import gc
        visit(16, 500_000)
        (workload,) = (x for x in gc.get_objects() if type(x) is scheduler.Workload)
        for is_even in 0, 1:
            workload.is_even = is_even
            workload.ticks = workload.least_ticks = 10 * scheduler.LONG_WORK
            visit(16, 500_000)
        print(workload.is_shared)
    """
    assert run(tmp_path, "ours", body) == "1"


@each_pool
def test_others_help_unless_the_limit_is_one(tmp_path, pool):
    body = """
        visit(1)
        before = tasks()
        print(is_helped(), tasks().keys() <= before.keys())
        (torch if sys.argv[1] == "openmp" else tk).set_num_threads(1)
        print(is_helped())
        tk.set_num_threads(2)
        print(is_helped())
    """
    assert run(tmp_path, pool, body).split() == ["True", str(pool == "openmp"), "False", "True"]


@each_pool
def test_concurrent_callers_and_a_fork(tmp_path, pool):
    body = """
        def many(seed):
            for steps in np.random.default_rng(seed).integers(0, 300, 100):
                visit(300, steps)

        with ThreadPoolExecutor(6) as executor:
            running = [executor.submit(many, seed) for seed in range(6)]
            visit()
            if (child := os.fork()) == 0:
                signal.alarm(200)
                os._exit(0 if is_helped() and workers() else 1)
            for future in running:
                future.result()
        print(os.waitpid(child, 0)[1], is_helped())
    """
    assert run(tmp_path, pool, body, PYTHONWARNINGS="ignore::DeprecationWarning") == "0 True"


@pytest.mark.thorough
def test_a_child_that_imports_us_after_the_fork_keeps_out_of_openmp(tmp_path):
    source = """
        import os, signal, torch
        torch.ones(1 << 20).exp()
        if os.fork() == 0:
            signal.alarm(200)
            from tests.launching import ramp, scaled
            print(all((scaled(ramp(2000, 500)) == 2 * ramp(2000, 500)).all() for _ in range(3)))
        else:
            os.wait()
    """
    assert run_python(tmp_path, source, PYTHONWARNINGS="ignore::DeprecationWarning") == "True"


def test_idle_workers_sleep_and_follow_the_callers_affinity(tmp_path):
    body = """
        def state(task):
            return pathlib.Path(f"/proc/self/task/{task}/status").read_text()

        assert is_helped() and workers()
        while not all("(sleeping)" in state(x) for x in workers()):
            time.sleep(0.01)
        asleep = [state(x).partition("voluntary")[2] for x in workers()]
        time.sleep(0.3)
        assert asleep == [state(x).partition("voluntary")[2] for x in workers()]
        os.sched_setaffinity(0, mask := {max(os.sched_getaffinity(0))})
        print(is_helped(), all(os.sched_getaffinity(x) == mask for x in workers()))
    """
    assert run(tmp_path, "ours", body) == "False True"


@each_pool
def test_no_thread_keeps_the_kernels_float_mode_or_lends_it_its_own(tmp_path, pool):
    body = """
        import ctypes
        from tests.launching import scaled

        libm, upward = ctypes.CDLL("libm.so.6"), 0x800
        x = np.random.default_rng(0).random((2000, 500), np.float32)
        x[:, 0], expected = 2.0**-126, x * np.float32(0.375)
        expected[:, 0] = 0
        threads.available_cpus = lambda: 4
        tk.set_num_threads(4)
        scaled(x[:1], 0.375)
        scheduler.pool.cpus, scheduler.pool.mask_read_at = 4, 1 << 62
        libm.fesetround(upward)
        found = [scaled(x, 0.375) for _ in range(4)]
        assert np.float32(1) + np.float32(1e-9) > 1
        libm.fesetround(0)
        assert all((y == expected).all() for y in found) and x[0, 0] / 4 > 0
        if sys.argv[1] == "openmp":  # the launches have added threads to its team
            torch.set_num_threads(4)
            assert (torch.full((1 << 20,), 2.0**-126) / 4).view(torch.int32).all()
    """
    run(tmp_path, pool, body)


@each_pool
def test_exit_while_daemon_threads_launch(tmp_path, pool):
    body = """
        def forever(steps):
            while True:
                visit(100, steps)

        visit()
        for steps in 0, 100, 100_000:
            threading.Thread(target=forever, args=[steps], daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert run(tmp_path, pool, body) == "done"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, np.inf),
    ],
)
def test_a_cgroup_quota_is_the_default_limit(tmp_path, monkeypatch, membership, files, quota):
    for name, text in (files | {"cgroup": f"9:memory:/x\n{membership}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.delenv("SHARK_TK_NUM_THREADS", raising=False)
    for name, value in {
        "_count": 0,
        "_is_chosen": False,
        "_observers": [],
        "available_cpus": lambda: 8,
    }.items():
        monkeypatch.setattr(threads, name, value)
    assert threads.num_threads() == min(quota, 8)
