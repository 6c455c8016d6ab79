"""A launch context that runs each kernel's aarch64 code, in IREE's own tool under QEMU."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import shark_tk as tk
from shark_tk.compiler.codegen.host import arguments, commands
from shark_tk.compiler.dump import Dump
from shark_tk.compiler.toolchain import iree_compiler
from shark_tk.ir import dtypes
from shark_tk.ir.core import BufferRole
from shark_tk.jit.runners.base import CompiledRunner
from shark_tk.runtime.launch import staging
from tests.devices import unavailable

_TOOL = Path(sys.prefix, "aarch64/iree/_runtime_libs/iree-run-module")  # see the Makefile
_QEMU = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"
# The plain target runs on a CPU with no later instructions, so that one of those would trap.
_MODELS = {"cpu:aarch64": "cortex-a72", "cpu:aarch64-dotprod": "neoverse-n1"}


class Emulated(tk.gen.TestLaunchContext):
    """An `OutputBuffer` starts as zeros here, whatever its array held."""

    def __init__(self, target="cpu:aarch64"):
        if not (shutil.which(_QEMU[0]) and _TOOL.exists()):
            unavailable(
                "no emulator: install the packages in .ci/run, and use `make test-thorough`"
            )
        super().__init__(target=target, run=False)

    def _mode(self):
        return super()._mode(), "emulated"

    def _runner(self, spec):
        return _EmulatedRunner(spec.as_dense())


class _EmulatedRunner(CompiledRunner):
    _modules = {}  # noqa: RUF012

    def run(self, call):
        arrays, _, scalars, _ = call
        with (
            staging.on_host(self._operands(arrays), None) as staged,
            tempfile.TemporaryDirectory() as folder,
        ):
            Path(folder, "kernel.vmfb").write_bytes(self._module())
            flags = [*self._buffer_flags(staged, folder), *self._number_flags(scalars)]
            target, scratch = self.spec.target, self.build.compilation.scratch_bytes
            _, *options = commands.run_command(target, scratch, "kernel.vmfb")
            command = [*_QEMU, _MODELS.get(target.name, "max"), _TOOL, *options, *flags]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stderr
            for buffer, array in zip(self.spec.buffers, staged, strict=True):
                if buffer.position in self.spec.written and array.size:
                    result = np.fromfile(Path(folder, f"{buffer.position}.out"), array.dtype)
                    array[...] = result.reshape(array.shape)
        return True

    def _module(self):
        text, flags = self.dense.dispatch_ir(), self.spec.target.flags
        if text not in self._modules:
            dump = Dump("kernel", "emulated", is_wanted=False)
            self._modules[text] = iree_compiler.compile_module("kernel", text.encode(), flags, dump)
        return self._modules[text]

    def _buffer_flags(self, staged, folder):
        for buffer, array in zip(self.spec.buffers, staged, strict=True):
            if buffer.role in (BufferRole.INPUT, BufferRole.IN_PLACE):
                rank = buffer.batch_rank
                shape = (
                    array.shape
                    if rank is None
                    else (np.prod(array.shape[:rank], dtype=int), *array.shape[rank:])
                )
                Path(folder, f"{buffer.position}.bin").write_bytes(array.tobytes())
                type = "x".join([*map(str, shape), dtypes.MLIR_NAMES[buffer.dtype]])
                yield f"--input={type}=" + f"@{buffer.position}.bin" * bool(array.size)
            if buffer.position in self.spec.written:
                yield f"--output=@{buffer.position}.out"

    def _number_flags(self, scalars):
        program, encoded = self.build.compilation.program, iter(self.encoded(scalars))
        values = dict(zip(self.build.workload, self.spec.workload, strict=True)) | self.spec.values
        numbers = [next(encoded) if x.binds is None else values[x.binds] for x in program.scalars]
        numbers += [values[x] for x in arguments.open_symbols(program)]
        return [f"--input={x!r}" for x in numbers]
