"""Naming devices, their properties, and choosing where a launch runs."""

import copy as copying
import os
import pickle
import re
import shutil
import subprocess

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
from shark_tk.jit.contexts import entered
from shark_tk.runtime.devices.device import PROPERTIES
from tests.launching import ramp, run_python, scaled


def test_the_cpu_is_first_and_every_listed_device_exists():
    listed = tk.devices()
    assert listed[0] == tk.Device("cpu") == tk.Device("cpu:0") == tk.Device()
    for device in listed:
        assert device.exist is True
        assert tk.Device(str(device)) is tk.Device(device) is device
        assert pickle.loads(pickle.dumps(device)) is copying.deepcopy(device) is device


@pytest.mark.parametrize(
    ("name", "kind", "index", "dlpack_type"),
    [
        ("cpu:1", "cpu", 1, 1),
        ("cuda:99", "cuda", 99, 2),
        ("hip:99", "hip", 99, 10),
        ("vulkan:99", "vulkan", 99, 7),
        ("metal:99", "metal", 99, 8),
    ],
)
def test_an_absent_device(name, kind, index, dlpack_type):
    device = tk.Device(name)
    assert (device.kind, device.index, device.dlpack_device_type()) == (kind, index, dlpack_type)
    assert device.exist is False
    assert {getattr(device, name) for name in PROPERTIES} == {None}
    refused = f"the device {name} is not present.* Present: {', '.join(map(str, tk.devices()))}"
    with tk.gen.LaunchContext(device=device), pytest.raises(tk.DeviceError, match=refused):
        scaled(ramp(2, 2))
    for use in device.create_stream, device.sync, lambda: tk.asarray(ramp(2), device):
        with pytest.raises(tk.DeviceError, match=refused):
            use()


@pytest.mark.parametrize("name", ["", "cuda:", "cuda:-1", "cuda:sm_90", "cpu:0:0", "tpu", 0, None])
def test_a_wrong_name(name):
    with pytest.raises(tk.Error, match=re.escape(repr(name))):
        tk.Device(name)


def test_the_cpus_properties_are_the_systems(cpu):
    assert cpu.multi_processor_count == len(os.sched_getaffinity(0))
    assert cpu.total_global_memory == psutil.virtual_memory().total
    assert 0 < cpu.available_global_memory < cpu.total_global_memory
    assert cpu.warp_size is cpu.max_threads_per_block is cpu.compute_version is None
    with pytest.raises(AttributeError):
        cpu.warp_size = 32


def test_vulkans_target_follows_its_properties(vulkan):
    target = vulkan._target
    assert target.subgroup_size in (1, vulkan.warp_size)
    assert target.shared_bytes == vulkan.max_shared_memory_per_block
    assert 128 <= target.max_threads <= vulkan.max_threads_per_block


@pytest.mark.skipif(not shutil.which("vulkaninfo"), reason="install Debian's vulkan-tools")
def test_vulkans_properties_are_those_that_vulkaninfo_reads(vulkan):
    report = subprocess.run(["vulkaninfo"], capture_output=True, text=True, check=True).stdout
    report = report[report.index(f"= {vulkan.device_name}") :]

    def said(name):
        return re.search(rf"\b{name} += (\w+)", report)[1]

    assert vulkan.warp_size == int(said("subgroupSize"))
    assert vulkan.max_threads_per_block == int(said("maxComputeWorkGroupInvocations"))
    assert vulkan.max_shared_memory_per_block == int(said("maxComputeSharedMemorySize"))
    assert vulkan.texture_spatial_limit == int(said("maxImageDimension2D"))
    assert vulkan._max_argument_bytes == int(said("maxStorageBufferRange"))
    assert vulkan._target.operand_words == int(said("maxPushConstantsSize")) // 4
    assert f"= {vulkan.total_global_memory} (" in report
    assert re.search(
        r"maxComputeWorkGroupSize: count = 3\s+(\d+)\s+(\d+)\s+(\d+)", report
    ).groups() == tuple(map(str, vulkan.max_thread_dimensions))
    for feature, name in ("f64", "shaderFloat64"), ("i8", "shaderInt8"), ("f16", "shaderFloat16"):
        assert (feature in vulkan._target.features) == (said(name) == "true")


def test_an_inner_context_keeps_the_device_unless_it_names_another(toy):
    x = tk.asarray(ramp(1, 3), toy)
    with tk.gen.LaunchContext(device="cpu"):
        with tk.gen.LaunchContext({}), pytest.raises(tk.DeviceError, match="the launch is on cpu"):
            scaled(x)
        with tk.gen.LaunchContext(device=toy), tk.gen.TestLaunchContext() as context:
            assert scaled(x).numpy().tolist() == [[0, 2, 4]]
            with tk.gen.TestLaunchContext(target="cpu"):
                assert scaled(tk.asarray(x, "cpu")).device.kind == "cpu"
    assert len(context.launches) == 1
    assert scaled(x).device is toy


def test_a_target_runs_on_the_device_that_has_it(vulkan):
    with tk.gen.TestLaunchContext(target="vulkan") as context:
        assert_array_equal(scaled(ramp(2, 3)), 2 * ramp(2, 3))
    assert context.launches[0].flags == list(vulkan._target.flags)
    with pytest.raises(tk.DeviceError, match="vulkan:0 cannot run code for cuda:sm_90"):
        tk.gen.TestLaunchContext(target="cuda:sm_90", device=vulkan)


@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942", "metal", "vulkan"])
def test_ir_needs_no_device(target):
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        assert not scaled(ramp(2, 3)).any()
    assert "gpu.thread_id" in context.launches[0].mlir
    assert target.partition(":")[0] in " ".join(context.launches[0].flags)


def test_tensor_cores_are_asked_for_by_keyword_or_by_name():
    def target(**options):
        with tk.gen.TestLaunchContext(run=False, **options):
            return entered.get().target()

    plain, named = target(target="hip:gfx942"), target(target="hip:gfx942+tensor-cores")
    assert (plain.uses_tensor_cores, named.uses_tensor_cores) == (False, True)
    assert target(target="hip:gfx942", tensor_cores=True) == named
    assert target(target="cuda:sm_90").uses_tensor_cores
    with tk.gen.LaunchContext(tensor_cores=True):
        assert target(target="hip:gfx942") == named
        assert not target(target="cuda:sm_90", tensor_cores=False).uses_tensor_cores
        assert_array_equal(scaled(np.float32([[1]])), [[2]])


def test_the_cpu_needs_no_plugin_and_no_other_driver(tmp_path):
    source = """
        import sys
        import shark_tk as tk
        from shark_tk.runtime.devices.backends.registry import REGISTRY
        from tests.launching import ramp, scaled

        print("iree.runtime" in sys.modules)
        with tk.Device("cpu").create_stream():
            y = scaled(tk.asarray(ramp(1, 2)))
        print(y.numpy(), REGISTRY._has_plugins, "vulkan" in open("/proc/self/maps").read())
    """
    assert run_python(tmp_path, source) == "False\n[[0. 2.]] False False"
