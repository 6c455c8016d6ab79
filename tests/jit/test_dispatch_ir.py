"""Test dispatch IR: the commands at its top, its checks of shapes, and its length."""

import os
import re
import shlex
import subprocess
import sysconfig

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from examples.matmul import BK, BM, BN, matmul
from examples.softmax import softmax
from tests.devices import vulkan_device
from tests.launching import B, K, M, N, ramp

thorough = pytest.mark.thorough
f32 = tkl.f32
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def ir_of(kernel, *args, target=None):
    with tk.gen.TestLaunchContext(run=False, target=target) as context:
        kernel(*args)
    return context.launches[0].mlir


def shell(command, folder):
    environment = os.environ | {"PATH": PATH}
    return subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, errors="replace"
    )


class Module:
    """Compiled by the first line of its own text."""

    def __init__(self, folder, text):
        self.folder = folder
        (folder / "kernel.mlir").write_text(text, "utf-8")
        build, self.example = (line.removeprefix("// ") for line in text.splitlines()[:2])
        done = shell(build, folder)
        assert done.returncode == 0, done.stderr

    def call(self, *inputs):
        command = self.example.partition(" --input")[0]
        return shell(f"{command} {shlex.join(f'--input={x}' for x in inputs)}", self.folder)

    def results(self, *inputs):
        done = self.call(*inputs) if inputs else shell(self.example, self.folder)
        assert done.returncode == 0, done.stderr
        return re.findall(r"^result.*\n(.*)", done.stdout, re.MULTILINE)

    def refusal(self, *inputs):
        done = self.call(*inputs)
        assert done.returncode == 1, done.stdout + done.stderr
        return done.stderr


@tk.gen.kernel(tkl.cdiv(N, 256))
def add(a: tkl.InputBuffer[N, f32], b: tkl.InputBuffer[N, f32], c: tkl.OutputBuffer[N, f32]):
    i = tkl.program_id(0) * 256
    c[i : i + 256] = a[i : i + 256] + b[i : i + 256]


def assert_add_is_checked(module):
    assert module.results("3xf32=1 2 3", "3xf32=10") == ["3xf32=11 12 13"]
    for sizes in (64, 2), (2, 64), (1 << 20, 1):
        message = module.refusal(*(f"{size}xf32=1" for size in sizes))
        assert "dim 0 of `b` must equal `N`, with N from dim 0 of `a`" in message
    assert re.search(r"\bb element type mismatch", module.refusal("4xf32=1", "4xf16=1"))
    assert re.search(r"\ba shape rank mismatch", module.refusal("4x1xf32=1", "4xf32=1"))


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_the_first_lines_compile_and_run_it(tmp_path, target):
    if target == "vulkan":
        vulkan_device()
    module = Module(tmp_path, ir_of(add, ramp(3), ramp(3), target=target))
    assert module.results() == ["8xf32=2 2 2 2 2 2 2 2"]
    assert_add_is_checked(module)


def test_an_exported_file_checks_shapes(tmp_path):
    add.export(tmp_path / "add.vmfb")
    module = Module.__new__(Module)
    module.folder, module.example = tmp_path, "iree-run-module --module=add.vmfb"
    assert_add_is_checked(module)


@tk.gen.kernel(1, requires=[N % 3 == 0, N > 100, K < 3])
def RUN(  # noqa: N802 (a name that lit looks for)
    CHECK: tkl.InputBuffer[N - 100, tkl.f64],
    größe: tkl.InputBuffer[K, tkl.bool],
    half: tkl.InputBuffer[K, tkl.bf16],
    tiny: tkl.InputBuffer[K, tkl.f8e4m3fn],
    y: tkl.OutputBuffer[2, tkl.f64],
    scale: tkl.f64,
    count: tkl.u8,
):
    y[0] = (
        (CHECK[0] + 1e-12 - 1)
        * 1e12
        * scale
        * count
        * größe[K - 1]
        * half[K - 1]
        * tkl.to_dtype(tiny[K - 1], f32)
    )
    y[1] = N


def test_f64_other_dtypes_and_requirements_in_the_example(tmp_path):
    narrow = (np.ones(2, dtype.numpy) for dtype in (tkl.bf16, tkl.f8e4m3fn))
    text = ir_of(RUN, np.ones(5), np.ones(2, bool), *narrow, 1, 1)
    assert not re.search(r"(RUN|CHECK[-A-Z]*|REQUIRES|XFAIL|UNSUPPORTED|DEFINE):|END\.", text)
    module = Module(tmp_path, text)
    (result,) = module.results()
    kept, size = map(float, result.removeprefix("2xf64=").split())
    assert kept == pytest.approx(1, abs=1e-3)  # f32 would give 0
    assert size > 100 and size % 3 == 0
    # `requires` is not checked.
    assert module.results("1xf64=1", "3xi1=01", "3xbf16=1", "3xf8E4M3FN=1", 0, 1) == ["2xf64=0 101"]


@pytest.mark.parametrize(
    "target",
    [
        "cuda:sm_90",
        *(pytest.param(x, marks=thorough) for x in ("hip:gfx942", "metal", "cpu:aarch64")),
    ],
)
def test_the_checks_compile_for_other_targets(tmp_path, target):
    Module(tmp_path, ir_of(derived, *DERIVED, target=target))
    assert b"dim 0 of `blocks` must equal `cdiv(N, 4)`" in (tmp_path / "kernel.vmfb").read_bytes()


@tk.gen.thread(M - 1, K)
def derived(
    odd: tkl.InputBuffer[2 * N + 1, f32],
    blocks: tkl.KernelBuffer[tkl.cdiv(N, 4), 3, f32],
    short: tkl.OutputBuffer[N - 2, f32],
    wide: tkl.OutputBuffer[K / 2, K // M, f32],
    rows: M,
    again: N,
):
    short[0] = odd[2 * N]


DERIVED = ramp(7), ramp(1, 3), ramp(1), ramp(1, 1), 2, 3


@pytest.mark.parametrize("target", ["cpu", pytest.param("vulkan", marks=thorough)])
def test_dims_that_are_expressions(tmp_path, target):
    if target == "vulkan":
        vulkan_device()
    with tk.gen.TestLaunchContext(run=False, target=target) as context:
        derived(*DERIVED)
    module = Module(tmp_path, context.launches[0].mlir)
    assert len(module.results()) == 3
    good = {"odd": "7xf32=5", "blocks": "1x3xf32=0", "rows": 2, "again": 3, "K": 2}
    assert module.results(*good.values())[1] == "1xf32=5"
    for changes, message in [
        (
            {"odd": "8xf32=5"},
            "dim 0 of `odd` must equal `2*N + 1`, with N from the argument `again`",
        ),
        ({"blocks": "2x3xf32=0"}, "dim 0 of `blocks` must equal `cdiv(N, 4)`"),
        ({"blocks": "1x2xf32=0"}, "blocks shape dimension 1 mismatch"),
        ({"rows": -1}, "the argument `rows` must not be negative"),
        ({"K": -2}, "the argument `K` must not be negative"),
        ({"odd": "3xf32=5", "again": 1}, "dim 0 of `short` is `N - 2`, which is negative"),
        ({"K": 3}, "dim 0 of `wide` is `K/2`, which is no integer"),
        ({"rows": 0}, "dim 1 of `wide` is `K // M`, which divides by zero"),
        ({"K": 1 << 40}, "`wide` does not fit in memory"),
        ({"again": (1 << 63) - 1}, "`2*N + 1`, which is too large"),
    ]:
        assert message in module.refusal(*(good | changes).values())


def test_symbols_that_dims_give(tmp_path):
    @tk.gen.thread(M - 1, B)
    def solved(
        product: tkl.InputBuffer[M * K, f32],
        odd: tkl.InputBuffer[2 * N + 3, f32],
        sizes: tkl.OutputBuffer[2, tkl.i64],
        rows: M,
        twice: M,
        programs: B,
    ):
        if tkl.program_id(0) + tkl.program_id(1) == 0:
            sizes[0], sizes[1] = K, N

    module = Module(tmp_path, ir_of(solved, ramp(4), ramp(3), np.ones(2, np.int64), 2, 2, 1))
    good = {"product": "6xf32=0", "odd": "7xf32=0", "rows": 2, "twice": 2, "programs": 1}
    assert module.results(*good.values()) == ["2xi64=3 2"]
    for changes, message in [
        ({"product": "7xf32=0"}, "dim 0 of `product` must equal `K*M`"),
        ({"odd": "6xf32=0"}, "dim 0 of `odd` must equal `2*N + 3`"),
        ({"odd": "1xf32=0"}, "`2*N + 3`, which would make N negative"),
        ({"twice": 3}, "the argument `twice` must equal `M`, with M from the argument `rows`"),
        ({"rows": 0, "twice": 0}, "which does not determine K when `M` is 0"),
        ({"rows": 6, "twice": 6, "programs": 1 << 62}, "the grid exceeds the limit"),
    ]:
        assert message in module.refusal(*(good | changes).values())


@tk.gen.kernel(M - 2)
def square(
    x: tkl.InputBuffer[N, N, f32], y: tkl.OutputBuffer[N, N, f32], size: N, unused: B, rows: M
):
    if tkl.program_id(0) == 0:
        y[:, :] = x[:, :] @ x[:, :]


@pytest.mark.parametrize("target", ["cpu", pytest.param("vulkan", marks=thorough)])
def test_constants_and_implicit_constants(tmp_path, target):
    if target == "vulkan":
        vulkan_device()
    # The IR for other constants must not be reused.
    ir_of(square.bind({B: 4}), ramp(2, 2), 2, 4, 3, target=target)
    module = Module(tmp_path, ir_of(square.bind({B: 5}), ramp(2, 2), 2, 5, 3, target=target))
    assert module.results() == ["2x2xf32=[2 2][2 2]"]
    assert "x shape dimension 0 mismatch" in module.refusal("1x2xf32=1", 2, 5, 3)
    assert "`size` must be 2, because N is compiled in" in module.refusal("2x2xf32=1", 3, 5, 3)
    assert "`unused` must be 5" in module.refusal("2x2xf32=1", 2, 4, 3)
    assert "grid axis 0 is `M - 2`, which is negative" in module.refusal("2x2xf32=1", 2, 5, 1)


def test_an_example_that_must_be_empty(tmp_path):
    @tk.gen.kernel(1, requires=[N == 0])
    def padded(x: tkl.InputBuffer[N, f32], y: tkl.OutputBuffer[N + 1, f32]):
        y[0] = x[0] + 3

    assert Module(tmp_path, ir_of(padded, ramp(0))).results() == ["1xf32=3"]


def test_the_example_has_room_for_a_large_scratch(tmp_path):
    @tk.gen.kernel(1)
    def mirrored(x: tkl.KernelBuffer[1 << 21, f32], y: tkl.OutputBuffer[1, f32]):
        x[:] = x[::-1] + 1
        y[0] = x[5]

    assert Module(tmp_path, ir_of(mirrored, ramp(1 << 21))).results()[1] == "1xf32=2"


@pytest.mark.parametrize("target", ["cpu:x86-64-v4", "vulkan", "cuda:sm_90"])
def test_it_is_folded(target):
    small = matmul.bind({BM: 16, BN: 16, BK: 8})
    launches = [(add, ramp(3), ramp(3)), (softmax, *[ramp(2, 2)] * 2), (small, *[ramp(2, 2)] * 3)]
    texts = [
        ir_of(*(x.copy() if n else x for n, x in enumerate(y)), target=target) for y in launches
    ]
    assert len(texts[0].splitlines()) < 200
    for text in texts:
        assert "loc(unknown)" not in text
        for function in re.split(r"func |export ", text)[1:]:
            constants = dict(re.findall(r"(%\S+) = arith.constant (.*?)(?: loc.*)?\n", function))
            assert len(set(constants.values())) == len(constants)
            for operands in re.findall(r"= arith\.(?!constant)\w+ (.*?) :", function):
                assert set(re.findall(r"%[^\s,]+", operands)) - constants.keys()
            for name in re.findall(r"(%\S+) = arith\.", function):
                assert len(re.findall(rf"{re.escape(name)}(?![\w-])", function)) > 1
