"""A derived backward with no launch to take its dtypes from: for an export, or to print its IR."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shark_tk.compiler.autodiff.dispatches import single_dispatch
from shark_tk.compiler.autodiff.tapes import Gauge
from shark_tk.errors import BadValueError
from shark_tk.export import exporting, variants
from shark_tk.ir.core import BufferRole
from shark_tk.ir.symbolic import by_name
from shark_tk.jit.backward import BackwardLauncher, DispatchLauncher
from shark_tk.lang.signature import Specialization
from shark_tk.targets import Target


def specialization_of(
    launcher: BackwardLauncher, variant: variants.Variant, target: Target
) -> Specialization:
    signature, constants = launcher.signature, launcher.constants_to_compile(target)[0]
    workload = variants.workload_of(signature, variant, constants)
    return Specialization(signature, constants, by_name(workload), *variant)


def export_backward(
    launcher: BackwardLauncher, path: Any, target: str | None, wanted: Mapping[Any, Any] | None
) -> None:
    """A file holds one dispatch, and all its variants have the same temporaries."""

    def refusal(reason: str) -> BadValueError:
        return BadValueError(f"`{launcher.name}` cannot be exported, since {reason}")

    if launcher.signature.batched:
        raise refusal("it has batch dims. Declare them as dims of the grid.")
    variant, *others = variants.expand(launcher.signature, wanted)
    if others:
        raise refusal("a backward's file has one variant. Choose it with `variants=`.")
    if absent := [x.like for x in launcher.signature.returned if x.like in variant.fixed]:
        raise refusal(f"`{absent[0]}` is absent. Leave it out with `wrt=`.")
    chosen = exporting.chosen_target(target)
    exporting.lower(launcher.forward, chosen, [variant], {})  # for its errors
    given = specialization_of(launcher, variant, chosen)
    program, guards = launcher.definition.source(given)
    if any(isinstance(x, Gauge) for x in program.buffers):
        raise refusal("the memory that it needs depends on its data")
    declared = {x.name: x.dtype for x in given.buffers if x.role is BufferRole.OUTPUT}
    single = DispatchLauncher(single_dispatch(program, declared), given, guards)
    exporting.export_kernel(single, path, target, wanted)
