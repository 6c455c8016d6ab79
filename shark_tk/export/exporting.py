"""`kernel.export`: a `.vmfb` that holds every variant, and a manifest of how to call them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from shark_tk import targets
from shark_tk.compiler.analysis.dispatch_limits import check_driver_limits
from shark_tk.compiler.dump import Dump
from shark_tk.compiler.pipeline import Compilation
from shark_tk.compiler.toolchain import iree_compiler
from shark_tk.errors import BadValueError, Error, LimitError
from shark_tk.export import files, manifest, variants
from shark_tk.export.variants import Variant
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit import contexts
from shark_tk.jit.builds import Build, with_compiler
from shark_tk.jit.launcher import Launcher
from shark_tk.lang.signature import Signature
from shark_tk.targets import Target
from shark_tk.targets.gpu import GpuTarget
from shark_tk.version import __version__

# By default a module is also a ZIP archive, whose own checksums ours would make wrong.
_NO_ZIP = "--iree-vm-emit-polyglot-zip=false"


def export_kernel(
    launcher: Launcher, path: Any, target: str | None, wanted: Mapping[Any, Any] | None = None
) -> None:
    chosen = chosen_target(target)
    selected = variants.expand(launcher.signature, wanted)
    files.write_file(path, exported(launcher, chosen, selected, {}))


def chosen_target(name: str | None) -> Target:
    return contexts.entered.get().target() if name is None else targets.find_target(name)


def lower(
    launcher: Launcher, target: Target, selected: list[Variant], sizes: Mapping[Symbol, int]
) -> tuple[dict[Symbol, int], list[Build]]:
    """Takes each variant as far as MLIR. Gives the constants compiled in, and a build for each.

    It uses the first of the kernel's configs that fits. Only an autotuned kernel has several.
    """
    definition, errors = launcher.definition, []
    for constants in launcher.constants_to_compile(target):
        compiled_in, builds = dict(constants), []
        try:
            for variant in selected:
                with _naming_absent(variant.fixed.keys() - selected[0].fixed.keys()):
                    build = variants.build_variant(definition, variant, constants, sizes, target)
                build.dispatch_ir(launcher.signature.requires)  # finds whether its tiles fit
                compiled_in |= build.compilation.program.constants  # adds the implicit ones
                builds.append(build)
        except (LimitError, variants.RequirementError) as error:
            errors.append(error)
        else:
            return compiled_in, builds
    raise errors[0]


@contextlib.contextmanager
def _naming_absent(absent: set[str]) -> Iterator[None]:
    """Adds advice to an error, since the user may never launch without these optional arrays."""
    try:
        yield
    except Error as error:
        if absent:
            name = min(absent)
            advice = f"If `{name}` is always passed, say so with `variants={{{name!r}: True}}`."
            error.args = (f"without `{name}`, {error.args[0]} {advice}",)
        raise


def exported(
    launcher: Launcher, target: Target, selected: list[Variant], sizes: Mapping[Symbol, int]
) -> bytes:
    """The content of the file. `sizes` is as for `build_variant`."""
    iree_compiler.version()  # a clear error if the compiler is missing
    signature, target = launcher.signature, manifest.portable(target)
    constants, builds = lower(launcher, target, selected, sizes)
    stored = [
        _manifest_entry(signature, variant, build, f"${number}")
        for number, (variant, build) in enumerate(zip(selected, builds, strict=True))
    ]
    compilations = [x.compilation for x in builds]
    if isinstance(target, GpuTarget):  # a later card may allow less shared memory than the target
        used = with_compiler(lambda: max(x.shared_bytes for x in compilations))
        target = dataclasses.replace(target, shared_bytes=used)
    text = files.manifest_text(
        2 if signature.batched else 1,
        {
            "made_by": {"shark_tk": __version__, "iree": metadata.version("iree-base-compiler")},
            "target": manifest.write_target(target),
            "signature": manifest.write_signature(signature, constants),
            "variants": stored,
        },
    )
    suffixes = [x["suffix"] for x in stored]
    return files.with_checksum(with_compiler(lambda: _compiled(compilations, suffixes, text)))


def _compiled(compilations: list[Compilation], suffixes: list[str], manifest_text: str) -> bytes:
    from shark_tk.compiler.codegen.host.bundling import bundle
    from shark_tk.compiler.codegen.host.entry_points import emit_entry_points

    for compilation in compilations:
        check_driver_limits(compilation.program, compilation.target)
    modules = [
        x.emit(functools.partial(emit_entry_points, x.program), "exported") for x in compilations
    ]
    module = bundle(modules, suffixes, {files.REFLECTION_KEY: manifest_text})
    first = compilations[0]
    name, flags = first.program.name, (*first.target.flags, _NO_ZIP)
    dump = Dump(f"{name}-exported", first.key)
    return iree_compiler.compile_module(name, module.encode(), flags, dump)


def _manifest_entry(
    signature: Signature, variant: Variant, build: Build, suffix: str
) -> dict[str, Any]:
    for name, value in variant.fixed.items():
        default = signature.call_signature.parameters.get(name)
        if manifest.is_nameless(value) and not (default and value is default.default):
            raise BadValueError(
                f"an exported file cannot name {value!r}, so no caller could pass it as `{name}`. "
                "Use numbers, strings, tuples, dtypes, enums or a module's functions, or make it "
                "the parameter's default."
            )
    return {
        **manifest.write_variant(*variant),
        "suffix": suffix,
        "workload": [sym.name for sym in build.workload],
        "scratch_bytes": build.compilation.scratch_bytes,
        "wholly_written": sorted(build.wholly_written),
    }
