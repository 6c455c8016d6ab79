"""Kernels and tools that the tests of launching share, so that each kernel compiles once."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.gen.kernels import launcher_of

ROOT = Path(__file__).parents[1]
M, N, K, B = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.B
T = tkl.DTypeVar("T")


@tk.gen.thread(M)
def copy(x: tkl.InputBuffer[M, N, T], y: tkl.OutputBuffer[M, N, T]):
    i = tkl.program_id(0)
    y[i, :] = x[i, :]


@tk.gen.thread(M)
def two_outputs(
    x: tkl.InputBuffer[M, N, tkl.f32],
    y: tkl.OutputBuffer[M, N, tkl.f32],
    z: tkl.KernelBuffer[M, N, tkl.f32],
):
    i = tkl.program_id(0)
    y[i, :] = x[M - 1 - i, :]
    z[i, :] = z[i, :] + x[i, :]


@tk.gen.kernel(M)
def scaled(x: tkl.InputBuffer[M, N, T], y: tkl.OutputBuffer[M, N, T], factor: T = 2):
    i = tkl.program_id(0)
    y[i, :] = x[i, :] * factor


def forget_launches():
    for kernel in copy, two_outputs, scaled:
        launcher_of(kernel).forget_shapes()


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def start_python(folder, source, *args, **environment):
    """A new process that runs `source`. It is a file, because control flow needs the source."""
    script = folder / "script.py"
    if not script.exists() or script.read_text() != textwrap.dedent(source):
        script.write_text(textwrap.dedent(source))
    environment = {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, script, *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What it prints. It must succeed, and say nothing on stderr."""
    try:
        printed, complaints = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode, complaints) == (0, "")
    return printed.strip()


def run_python(folder, source, *args, **environment):
    return output_of(start_python(folder, source, *args, **environment))


def cached_kernels(folder):
    """The files in a cache, but for the native launcher and the results of tuning."""
    return [x for x in folder.glob("*") if not x.name.startswith(("launcher-", "ranking-"))]


def count_compiles(monkeypatch):
    """A list that gains the kernel's name each time that IREE's compiler runs."""
    from shark_tk.compiler.toolchain import iree_compiler

    names, compile_module = [], iree_compiler.compile_module

    def counting(name, *args):
        names.append(name)
        return compile_module(name, *args)

    monkeypatch.setattr(iree_compiler, "compile_module", counting)
    return names
