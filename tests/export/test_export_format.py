"""The exported file itself: what it stores, how it is written, and what is refused."""

import json
import os
import platform
import re

import iree.runtime as rt
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.export import manifest
from shark_tk.export.files import with_checksum, write_file
from shark_tk.lang.symbols import as_dim
from shark_tk.targets import cpu, find_target, gpu
from tests.devices import vulkan_device
from tests.export.test_stock_tools import run_tool
from tests.launching import B, M, N, T, ramp, scaled

doubled = {"variants": {T: tkl.f32}}


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    scaled.export(path := tmp_path_factory.mktemp("exported") / "scaled.vmfb", **doubled)
    return path.read_bytes()


@pytest.fixture
def load(tmp_path):
    def load_bytes(content):
        (tmp_path / "kernel.vmfb").write_bytes(content)
        return tk.load(tmp_path / "kernel.vmfb")

    return load_bytes


def reflection_of(content):
    module = rt.VmModule.copy_buffer(rt.VmInstance(), content)
    return json.loads(module.lookup_function("isolated_benchmark").reflection["shark_tk"])


def test_irees_own_tools_read_and_run_it(content, tmp_path):
    stored = reflection_of(content)
    assert stored["shark_tk_format_version"] == 1
    assert find_target(stored["target"]["name"]).runs_here()
    assert stored["signature"]["parameters"][0]["shape"] == stored["variants"][0]["workload"]
    (tmp_path / "kernel.vmfb").write_bytes(content)
    options = "--input=1x3xf32=1,2,3", "--input=1.5", f"--output=@{tmp_path}/y.npy"
    run_tool("iree-run-module", f"--module={tmp_path}/kernel.vmfb", *options)
    assert np.load(tmp_path / "y.npy").tolist() == [[1.5, 3, 4.5]]


@tk.gen.kernel(1)
def several(
    x: tkl.InputBuffer[N, T],
    first: tkl.OutputBuffer[N, T],
    kept: tkl.KernelBuffer[N, T],
    scratch: tkl.TemporaryBuffer[N, T],
    second: tkl.OutputBuffer[N, T],
    narrow: tkl.OutputBuffer[3, tkl.i8],
    same: tkl.OutputBuffer[3, tkl.i8],
):
    first[:], second[:], scratch[0], kept[0] = x[:] + 1, x[:] * 2, 7, 8
    narrow[1], same[2] = 3, 4


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_outputs_of_one_type_stay_apart(tmp_path, target):
    device = "local-sync" if target == "cpu" else vulkan_device().kind
    several.export(path := tmp_path / "kernel.vmfb", target, variants={T: [tkl.i32, tkl.f32]})
    expected = [[2, 3], [8, 5], [7, 0], [2, 4], [0, 3, 0], [0, 0, 4]]
    outputs = [tmp_path / f"{n}.npy" for n in range(len(expected))]
    options = ["--function=isolated_benchmark$1", "--input=2xf32=1,2", "--input=2xf32=5"]
    options += [f"--output=@{output}" for output in outputs]
    run_tool("iree-run-module", f"--module={path}", f"--device={device}", *options)
    assert [np.load(output).tolist() for output in outputs] == expected
    results = tk.load(path)(np.int32([1, 2]), np.int32([5, 5]))
    assert [x.tolist() for x in results] == [expected[0], *expected[3:]]


def test_any_damage_is_refused(content, load):
    assert_array_equal(load(content)(ramp(2, 2)), 2 * ramp(2, 2))
    start = content.index(b'{"shark_tk_format_version"')
    places = [*range(0, len(content), 97), *range(start, start + 120), len(content) - 1]
    flipped = [content[:n] + bytes([content[n] ^ 1]) + content[n + 1 :] for n in places]
    for damaged in [*(content[:n] for n in places), *flipped, content + b"\0"]:
        with pytest.raises(tk.Error, match=r"kernel\.vmfb is .*truncated"):
            load(damaged)


def test_a_newer_format_is_refused_as_that(content, load):
    newer = content.replace(b'format_version": 1', b'format_version": 3')
    for variant in newer, b"a container that IREE cannot open" + newer:
        with pytest.raises(tk.Error, match=r"version 3, which is newer.*up to version 2"):
            load(variant)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"InputBuffer"', b'"__import__x"'), (b'"variants"', b'"variantz"'), (b'["M"]', b"[[1]]")],
)
def test_a_sealed_manifest_that_makes_no_sense(content, load, old, new):
    assert old in content
    with pytest.raises(tk.Error, match="invalid manifest"):
        load(with_checksum(content.replace(old, new)))


def test_a_cpu_that_lacks_a_feature(content, load, monkeypatch):
    lost = reflection_of(content)["target"]["features"][0]
    monkeypatch.setitem(cpu.host_features(), lost, False)
    with pytest.raises(tk.DeviceError, match=f"this machine lacks the CPU features {lost}\\."):
        load(content)


def test_for_another_architecture(tmp_path):
    is_x86 = platform.machine() == "x86_64"
    target, machine = ("cpu:aarch64", 183) if is_x86 else ("cpu:x86-64-v3", 62)
    scaled.export(path := tmp_path / "kernel.vmfb", target, **doubled)
    content = path.read_bytes()
    assert content[content.index(b"\x7fELF") + 18] == machine
    with pytest.raises(tk.Error, match=f"is for {target}, but this machine lacks"):
        tk.load(path)


@pytest.mark.parametrize(
    ("target", "mark"), [("cuda:sm_90", b".target sm_90"), ("metal", b"metal")]
)
def test_for_a_gpu_that_is_absent(tmp_path, target, mark):
    scaled.export(path := tmp_path / "kernel.vmfb", target, variants={T: [tkl.f32, tkl.f16]})
    assert mark in path.read_bytes()
    assert reflection_of(path.read_bytes())["target"]["name"] == target
    if not tk.Device(target.partition(":")[0]).exist:
        with pytest.raises(tk.DeviceError, match=r"no such device\. Present: cpu"):
            tk.load(path)


@pytest.mark.parametrize(
    ("exported", "device", "shortfall"),
    [
        (gpu.cuda("sm_80", 48 << 10), gpu.cuda("sm_120"), None),
        (gpu.cuda("sm_80"), gpu.cuda("sm_120"), "has 101376 bytes"),
        (gpu.cuda("sm_90"), gpu.cuda("sm_86"), "is sm_86"),
        (gpu.hip("gfx942"), gpu.hip("gfx1100"), "is gfx1100"),
        (gpu.vulkan(), gpu.vulkan(subgroup_size=64, max_threads=1024), None),
        (gpu.vulkan(subgroup_size=8), gpu.vulkan(subgroup_size=64), "has subgroups of 64, not 8"),
        (gpu.vulkan(), gpu.vulkan(features=["i8", "i16", "i64"]), "lacks the features f16"),
        (gpu.vulkan(), gpu.vulkan(max_threads=128), "allows 128 threads"),
        (gpu.vulkan(), gpu.vulkan(shared_bytes=16384), "has 16384 bytes"),
        (gpu.metal(), gpu.vulkan(), "runs code for vulkan"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_which_gpus_run_a_file(exported, device, shortfall):
    found = manifest.DeviceRequirements(manifest.write_target(exported)).shortfall(device)
    assert found.startswith(shortfall) if shortfall else found is None


@pytest.mark.parametrize(
    "dim",
    [7, N, (2 * (N % 3)) % 5, M / 2, N / B, N**2 - M, tkl.cdiv(M * N, B), (N - 1) // B + 1],
    ids=str,
)
def test_dims_survive_as_json(dim):
    assert manifest.read_dim(json.loads(json.dumps(manifest.write_dim(as_dim(dim))))) == as_dim(dim)


def test_values_survive_as_json():
    values = None, True, 1, 1.0, -0.0, -np.inf, np.nan, 1 << 70, "1", (1, ("a",)), tkl.i4, T, N + 1
    texts = [json.dumps(manifest.write_value(value), allow_nan=False) for value in values]
    assert repr([manifest.read_value(json.loads(text)) for text in texts]) == repr(list(values))


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "kernel.vmfb").write_bytes(b"old")
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_full)
        with pytest.raises(tk.Error, match=r"cannot write .*kernel\.vmfb: No space left"):
            scaled.export(path, **doubled)
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == (b"old", [path, link])
    write_file(link, b"new")
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert path.read_bytes() == b"new"


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe":
        with pytest.raises(tk.Error, match=f"cannot read {re.escape(str(path))}: it is not a reg"):
            tk.load(path)
    with pytest.raises(FileNotFoundError, match="cannot read") as caught:
        tk.load(tmp_path / "absent")
    assert isinstance(caught.value, tk.Error)
    with pytest.raises(tk.Error, match="expected the path"):
        tk.load(0)
    with pytest.raises(tk.Error, match=r"cannot write .*No such file"):
        write_file(tmp_path / "absent" / "kernel.vmfb", b"")
