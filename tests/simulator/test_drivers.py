"""Loading the vendor's library, its memory, faults and exit, through IREE's real driver."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.devices import GPU
from tests.launching import T, ramp, run_python, scaled
from tests.simulator import building

pytestmark = pytest.mark.usefixtures("simulator")

START = f"""
import ctypes, os, sys, warnings
import numpy as np
import shark_tk as tk
from tests.launching import scaled

warnings.simplefilter("ignore", DeprecationWarning)
if os.environ.get("PRELOADED"):
    ctypes.CDLL(os.environ["PRELOADED"])
x = tk.asarray(np.ones((4, 8), np.float32), "{GPU}")
print(scaled(x).numpy().max(), flush=True)
"""


@pytest.fixture(autouse=True)
def _compiled():
    """The children find the kernel in the cache, compiled both for a stream and for none."""
    x = tk.asarray(np.ones((4, 8), np.float32), GPU)
    scaled(x)
    with x.device.create_stream() as stream:
        scaled(x)
    stream.sync()


@pytest.mark.parametrize(
    "ending",
    [
        "with x.device.create_stream(): [scaled(x) for _ in range(200)]",
        "assert not os.waitpid(os.fork() or sys.exit(), 0)[1]",
    ],
    ids=["queued", "forked"],
)
def test_a_process_exits_cleanly(ending, tmp_path):
    assert run_python(tmp_path, START + ending) == "2.0"


@pytest.mark.parametrize("stream", ["None", "x.device.create_stream()"])
def test_a_fault_is_raised_and_the_process_exits(stream, tmp_path):
    ending = f"""
x._memory.address, x._memory._buffer, stream = 256, None, {stream}  # no memory is there
for _ in range(2):
    try:
        with tk.gen.LaunchContext(device="{GPU}", stream=stream):
            scaled(x).numpy()
    except tk.DeviceError as error:
        print("stray access" in str(error))
    x = np.ones((4, 8), np.float32) if stream is None else x
"""
    assert run_python(tmp_path, START + ending).split() == ["2.0", "True", "True"]


def test_a_library_with_only_a_versioned_name(tmp_path):
    """NVIDIA's is on the loader's path. AMD's is not, but PyTorch has loaded it."""
    name = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}[GPU]
    building.link(GPU, path := tmp_path / name, name)
    places = {"LD_LIBRARY_PATH": tmp_path if GPU == "cuda" else "", "PRELOADED": path}
    assert run_python(tmp_path, START, **places) == "2.0"


def test_freed_arrays_are_reused_unless_another_library_has_seen_them(simulator):
    x = tk.asarray(ramp(3, 5), GPU)
    scaled(x)
    with simulator.tracing() as calls:
        for step in range(3):
            y = scaled(x, step)
            del y
    assert not [name for name, _ in calls if "alloc" in name.lower() or "Free" in name]
    y = scaled(x)
    y.__dlpack__()
    # On HIP, a thread of IREE's may still hold the launch's buffers, and then frees this one.
    with simulator.tracing(until="Free") as calls:
        del y
    assert [name for name, _ in calls if "Free" in name]


def test_a_download_reads_cached_memory(simulator):
    x = tk.asarray(ramp(3, 5), GPU)
    with simulator.tracing() as calls:
        np.testing.assert_array_equal(x.numpy(), ramp(3, 5))
    names = {name for name, _ in calls}
    assert names & {"cuMemHostAlloc", "hipHostMalloc"}
    assert "write_combined" not in names


@pytest.mark.skipif(GPU != "cuda", reason="only CUDA's code runs on later cards")
def test_an_export_runs_on_a_later_card_that_has_less_shared_memory(tmp_path):
    scaled.export(tmp_path / "scaled.vmfb", target="cuda:sm_80", variants={T: tkl.f32})
    source = """
        import sys, numpy, shark_tk
        print(shark_tk.load(sys.argv[1])(numpy.ones((1, 2), "f4")))
    """
    assert (
        run_python(tmp_path, source, tmp_path / "scaled.vmfb", SIMULATED_CUDA="sm_86")
        == "[[2. 2.]]"
    )
