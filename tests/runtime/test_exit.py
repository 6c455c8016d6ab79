"""The main thread exits while daemon threads are using shark_tk."""

import os

import pytest

from tests.devices import vulkan_device
from tests.launching import run_python
from tests.runtime.processes import linux_only, script

thorough = pytest.mark.thorough

# Each is the body of a daemon thread's endless loop.
WORK = {
    "small launches": "check()",
    "long launches": "add(large, 1)",
    "a stream": "with stream: add(large, 1); add(large, 1); stream.sync()",
    "a stream that is never waited for": "with stream: add(large[:1000], 1)",
    "compiling": "check(int.from_bytes(os.urandom(3)))",
    "vulkan": "with tk.gen.LaunchContext(device='vulkan'): check()",
}
QUICK = "long launches", "compiling"


@pytest.mark.parametrize(
    "work", [x if x in QUICK else pytest.param(x, marks=thorough) for x in WORK]
)
def test_the_status_is_zero(tmp_path, work):
    if work == "vulkan":
        vulkan_device()
    (temporary := tmp_path / "temporary").mkdir()
    source = script(f"""
        large, rounds = np.ones(1 << 21, np.int32), threading.Semaphore(0)

        def work():
            stream = tk.Device("cpu").create_stream()
            while True:
                {WORK[work]}
                rounds.release()

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)  # so that the threads have time to come back from IREE

        slow = sys.slow = Slow()
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(2):
            rounds.acquire()
        time.sleep(0.1)
    """)
    run_python(tmp_path, source, TMPDIR=temporary)
    assert not os.listdir(temporary)


def test_an_earlier_exit_handler_can_still_use_a_daemon_thread(tmp_path):
    source = "import atexit; atexit.register(lambda: finish())" + script("""
        from queue import Queue

        jobs = Queue()

        def work():
            while True:
                check(jobs.get())
                jobs.task_done()

        def finish():
            jobs.put(1)
            jobs.join()
            check()
            print("finished")

        threading.Thread(target=work, daemon=True).start()
    """)
    assert run_python(tmp_path, source) == "finished"


@thorough
def test_a_kernel_that_never_ends_does_not_hold_up_the_exit(tmp_path):
    source = script("""
        @tk.gen.thread(1)
        def spin(count: tkl.KernelBuffer[1, tkl.i64]):
            while tkl.atomic_add(count, 0, 1) >= 0:
                pass

        count = np.zeros(1, np.int64)
        threading.Thread(target=spin, args=[count], daemon=True).start()
        while not count[0]:
            time.sleep(0.01)
        print("running")
    """)
    assert run_python(tmp_path, source) == "running"


@thorough
@linux_only
def test_a_fork_of_a_vulkan_process_compiles_and_exits(tmp_path):
    vulkan_device()
    source = script("""
        check()
        kept = add(tk.asarray(np.int32([1]), "vulkan"), 1)
        if not (child := os.fork()):
            check(2)
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_python(tmp_path, source, SHARK_TK_CACHE_DIR=tmp_path, **quiet) == "3"
