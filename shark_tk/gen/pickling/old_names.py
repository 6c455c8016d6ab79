"""Where the names in release 0.1's pickles are now. Those name our internal modules.

A kernel that went by value is a pickle inside a pickle. `forms.OldUnpickler` opens that, and looks
here for every name but those that it has stand-ins for. The outer pickle is opened by `pickle` or
`torch.load`, which look here for a name that its module lacks, through the hooks of `install`.
"""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The old module, its names, and the module that has them now, below `shark_tk`. `old=new` is a name
# that has changed. A class must take the arguments and attributes of 0.1, or have a stand-in.
_TABLE = (
    ("errors", "CompileError DeviceError Error KernelWarning LimitError OutOfMemoryError", ""),
    ("errors", "PluginWarning RaceError", ""),
    ("gen.backward", "Backward Formula", "jit.launcher"),
    ("gen.binding", "Bindings=OldRecord", "gen.pickling.forms"),
    ("gen.contexts", "DebugLaunchContext LaunchContext TestLaunchContext", "gen"),
    ("gen.contexts", "LaunchRecord", "jit.contexts"),
    ("gen.decorators", "kernel thread", "gen"),
    ("gen.definition", "Definition", "jit.definition"),
    ("gen.export.files", "FileError MissingFileError", "export.files"),
    ("gen.export.loading", "LoadedKernel", "gen.kernels"),
    ("gen.export.loading", "StoredDefinition", "export.loading"),
    ("gen.export.loading", "load", ""),
    ("gen.export.sealing", "FormatError", "export.files"),
    ("gen.export.variants", "RequirementError UnboundError", "export.variants"),
    ("gen.kernels", "Kernel", "gen.kernels"),
    ("gen.kernels", "register_operators", "gen"),
    ("gen.operators.gradients", "GradientError", "errors"),
    ("gen.pickling", "_code=restore_marshalled", "gen.pickling.code"),
    ("gen.pickling", "_imported=imported _unpickled=old_unpickled", "gen.pickling.forms"),
    ("gen.tuning", "TunedKernel", "gen.kernels"),
    ("gen.tuning", "_Tuning=Tuning", "jit.autotuning"),
    ("gen.tuning", "autotune", ""),
    ("interop.libraries", "asarray", ""),
    ("interop.torch_private", "PyTorchVersionError", "interop.torch.private"),
    ("ir.dtypes", "DType bool index i4 i8 i16 i32 i64 u8 u16 u32 u64", "lang"),
    ("ir.dtypes", "f8e4m3fn f8e5m2 bf16 f16 f32 f64", "lang"),
    ("ir.symbolic", "CeilDiv FloorDiv FloorMod Greatest Least", "ir.symbolic"),
    ("kernels.attending", "attention", "kernels"),
    ("kernels.elementwise", "add swiglu", "kernels"),
    ("kernels.grids", "stencil transpose", "kernels"),
    ("kernels.norms", "add_rmsnorm layernorm", "kernels"),
    ("kernels.products", "matmul", "kernels"),
    ("kernels.rows", "cross_entropy softmax", "kernels"),
    ("kernels.sums", "sum", "kernels"),
    ("lang.buffer_types", "Const DTypeVar InputBuffer KernelBuffer OutputBuffer", "lang"),
    ("lang.buffer_types", "TemporaryBuffer", "lang"),
    ("lang.debugger.mode", "_Debug", "lang.debugger"),
    ("lang.debugger.mode", "is_debug", "lang"),
    ("lang.flow.loops", "for_loop range", "lang"),
    ("lang.grid", "Grid", "lang"),
    ("lang.indexing", "IndexingContext", "lang"),
    ("lang.memory", "_Subscripts", "lang.ops.memory"),
    ("lang.memory", "atomic_add atomic_max atomic_min load store", "lang"),
    ("lang.pointwise", "abs bitcast cdiv ceil clip cos erf exp exp2 floor fma isnan log", "lang"),
    ("lang.pointwise", "log1p log2 maximum minimum rsqrt sigmoid sin sqrt tanh to_dtype", "lang"),
    ("lang.pointwise", "where", "lang"),
    ("lang.products", "dot", "lang"),
    ("lang.random", "rand randn", "lang"),
    ("lang.reductions", "all any argmax argmin cumsum max mean min prod scan sum", "lang"),
    ("lang.shapes", "arange broadcast broadcast_in_dim concatenate constant", "lang"),
    ("lang.shapes", "num_programs program_id reshape transpose", "lang"),
    ("lang.signature", "Parameter", "lang.signature"),
    ("lang.symbols", "Expr sym", "lang"),
    ("lang.symbols", "Relation", "lang.symbols"),
    ("lang.tile", "Tile", "lang"),
    ("runtime.backends.protocol", "Backend", ""),
    ("runtime.device_arrays", "Array", ""),
    ("runtime.device_arrays", "copied", "runtime.arrays.device_arrays"),
    ("runtime.devices", "Device devices", ""),
    ("runtime.streams", "Stream", ""),
    ("runtime.threads", "set_num_threads", ""),
    ("runtime.timing", "benchmark", ""),
)
OLD_NAMES = {
    (f"shark_tk.{old}", name.split("=")[0]): (f"shark_tk.{new}".rstrip("."), name.split("=")[-1])
    for old, names, new in _TABLE
    for name in names.split()
}


def find(module: str, name: str) -> Any:
    if (module, name) not in OLD_NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    module, name = OLD_NAMES[module, name]
    return getattr(importlib.import_module(module), name)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for an old module that is gone. Python asks it last."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is None or not any(f"{old}.".startswith(f"{name}.") for old, _ in OLD_NAMES):
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find, module.__name__)


def install() -> None:
    """Answers for the old modules that are gone, and for those that have lost a name.

    `import shark_tk` has loaded every one of the latter by now, which a test checks.
    """
    sys.meta_path.append(importer := _Importer())
    for module, name in OLD_NAMES:
        if module in sys.modules and name not in vars(sys.modules[module]):
            importer.exec_module(sys.modules[module])
