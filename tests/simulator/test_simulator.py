"""The simulator finds each kind of fault, and counts as the hardware's documentation says."""

import numpy as np
import pytest

import shark_tk as tk
from tests.devices import GPU
from tests.simulator import ptx

pytestmark = pytest.mark.skipif(GPU != "cuda", reason="it runs PTX")

# Two warps. %own is the thread's offset, at `stride` bytes each, and %at is its place in the array.
KERNEL = """
.version 8.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry probe(.param .u64 array, .param .u32 stride) {{
    ld.param.u64 %rd0, [array];
    ld.param.u32 %r0, [stride];
    mov.u32 %r1, %tid.x;
    mul.lo.u32 %own0, %r1, %r0;
    cvt.u64.u32 %rd1, %own0;
    add.u64 %at0, %rd0, %rd1;
    xor.b32 %other0, %own0, 128;
    setp.lt.u32 %p0, %r1, 16;
    setp.lt.u32 %p1, %r1, 32;
    {}
    ret;
}}
"""
WRITE, READ = "st.shared.u32 [%own0], %r1;", "ld.shared.u32 %r2, [%other0];"
COPY = "cp.async.ca.shared.global [%own0], [%at0], 4; cp.async.commit_group;"
WAIT, BARRIER, STORE = "cp.async.wait_group 0;", "bar.sync 0;", "st.global.u32 [%at0], %r2;"


def run(body, stride=4, size=64):
    array = np.arange(size, dtype=np.int32) + 100
    ptx.launch(KERNEL.format(body), (1,), 64, 8192, array, stride)
    return array


@pytest.mark.parametrize(("fill", "first"), [(WRITE, 0), (COPY + WAIT, 100)])
def test_threads_exchange_through_shared_memory(simulator, fill, first):
    assert run(fill + BARRIER + READ + STORE).tolist() == [first + (n ^ 32) for n in range(64)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r2, [%at0+4];", "stray access to global"),
        ("ld.global.u32 %r2, [%at0+-4];", "stray access to global"),
        ("ld.shared.u32 %r2, [%own0+8000];", "stray access to shared"),
        ("ld.global.v2.u32 {%r2, %r3}, [%at0];", "misaligned"),
        ("@%p0 bra skip; bar.sync 0; skip:", "divergent barrier"),
        ("@%p1 bra skip; bar.sync 0; skip:", "not every warp"),
        ("@%p0 shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1;", "divergent"),
        (WRITE + READ, "written after another thread's read"),
        ("@%p1 " + WRITE + "@!%p1 " + READ, "read after another thread's write"),
        ("st.shared.u32 [tile], %r1;", "two threads write"),
        (COPY + BARRIER + READ, "during an asynchronous copy"),
        (COPY + BARRIER + WAIT + "@!%p1 " + READ, "read after another thread's write"),
        ("@%p1 " + READ + COPY, "starts while it is in use"),
    ],
)
def test_a_fault_is_found_and_is_sticky(simulator, body, message):
    with pytest.raises(tk.DeviceError, match=message):
        run(body)
    with pytest.raises(tk.DeviceError, match=message):
        tk.Device("cuda")._ask("synchronize")


@pytest.mark.parametrize(
    ("vector", "stride", "sectors", "conflicts"),
    [
        ("u32 %r2", 4, 4, 0),
        ("u32 %r2", 0, 1, 0),
        ("u32 %r2", 8, 8, 1),
        ("u32 %r2", 128, 32, 31),
        ("v4.u32 {%r2, %r3, %r4, %r5}", 16, 16, 0),
        ("v4.u32 {%r2, %r3, %r4, %r5}", 32, 32, 4),
    ],
)
def test_sectors_and_bank_conflicts_of_each_warp(simulator, vector, stride, sectors, conflicts):
    load = f"ld.shared.{vector}, [%own0];"
    loop = f"mov.u32 %n0, 0; again: {load} add.u32 %n0, %n0, 1; setp.lt.u32 %p2, %n0, 3;"
    with simulator.counting() as counts:
        run(f"ld.global.{vector}, [%at0]; {load} {loop} @%p2 bra again;", stride, 2048)
    found = counts.sectors, counts.bank_conflicts, counts.bank_conflicts_in_loops
    assert found == (2 * sectors, 2 * 4 * conflicts, 2 * 3 * conflicts)


def test_lanes_may_take_different_paths_to_one_barrier(simulator):
    paths = "setp.eq.u32 %p2, %r0, 4; @%p0 bra low; @%p2 bra meet; ret; low: @!%p2 ret; meet:"
    assert run(WRITE + paths + BARRIER + READ + STORE).tolist() == [n ^ 32 for n in range(64)]


def test_an_unknown_instruction_is_refused(simulator):
    with pytest.raises(tk.DeviceError, match=r"not simulated: tanh\.approx"):
        run("tanh.approx.f32 %r2, %r1;")
