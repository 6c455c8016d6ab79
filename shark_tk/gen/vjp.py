"""`tk.vjp`: a kernel's derived backward, as a kernel."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.gen.kernels import Kernel, launcher_of
from shark_tk.interop.torch import is_traced
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.signature import dtype_variables

# The derivation is imported only when a backward is made, which keeps start-up quick.
if TYPE_CHECKING:
    from shark_tk.jit.backward import BackwardLauncher

_MOST_OPTIONAL = 4


def vjp(kernel: Kernel, wrt: Iterable[str] | None = None) -> Kernel:
    """The backward that is derived from a `tk.gen.kernel`, as a kernel that returns gradients.

    It takes the kernel's required positional arguments, then a gradient for each float output, and
    the rest by keyword. It returns one array, or a tuple.

    Args:
        kernel: The kernel to differentiate. It must write to none of its arguments.
        wrt: The names of the inputs whose gradients are wanted, in the order to return them. By
            default, each float array and float scalar. An optional array that is None gets None.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.kernel(1)
        ... def scale(x: tkl.InputBuffer[N], factor: tkl.f32, y: tkl.OutputBuffer[N]):
        ...     y[:] = factor * x[:]
        >>> tk.vjp(scale)(np.float32([1, 2]), 3.0, np.float32([1, 1]))
        (array([3., 3.], dtype=float32), array(3., dtype=float32))
    """
    if not isinstance(kernel, Kernel):
        raise BadTypeError(f"tk.vjp takes a kernel from @tk.gen.kernel, but got {kernel!r}")
    if wrt is not None and not isinstance(wrt, Iterable):
        raise BadTypeError(f'`wrt` must be a list of names, such as ["x"], but got {wrt!r}')
    return VjpKernel(kernel, wrt if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt))


class VjpKernel(Kernel):
    """What `tk.vjp` returns. Its own launcher takes every array to be present, and a float."""

    _launcher: BackwardLauncher

    def __init__(self, forward: Kernel, wrt: tuple[str, ...] | None) -> None:
        from shark_tk.jit.derivatives import check_differentiable, float_names, is_required

        self._forward, self._wrt, launcher = forward, wrt, launcher_of(forward)
        self._signature = signature = launcher.signature
        check_differentiable(launcher.definition)
        floats = float_names(signature.passed)
        for name in wrt or ():
            if name not in floats:
                raise BadValueError(
                    f"`wrt` names {name!r}, which is no float input of `{signature.name}`. Those "
                    f"are: {', '.join(floats) or 'none'}."
                )
        if wrt is not None and not 0 < len(wrt) == len(set(wrt)):
            raise BadValueError(f"`wrt` must name some inputs, each once, but got {list(wrt)}")
        self._wanted = wrt or floats
        self._required = [x.name for x in signature.passed if is_required(x)]
        self._varying = [
            x for x in signature.passed_buffers if x.is_optional or isinstance(x.dtype, DTypeVar)
        ]
        self._cases: dict[tuple[str, ...], tuple[Kernel, list[bool]]] = {}
        super().__init__(self._case(())[0])
        # `torch.compile` cannot make a kernel, so those for absent arrays are made now.
        absent = [f"{x.name} absent" for x in self._varying if x.is_optional][:_MOST_OPTIONAL]
        for count in range(1, len(absent) + 1):
            for unusual in itertools.combinations(absent, count):
                with contextlib.suppress(BadTypeError):
                    self._add_case(unusual)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launches the backward. It returns one gradient, or a tuple of several."""
        given = dict(zip(self._required, args, strict=False)) | kwargs
        # These arrays are absent, or give their DTypeVar a dtype that has no gradient.
        unusual = []
        for x in self._varying:
            if (array := given.get(x.name)) is None and x.is_optional:
                unusual.append(f"{x.name} absent")
            elif "float" not in str(getattr(array, "dtype", "float")):
                unusual.append(f"{x.name} integer")
        if not unusual:
            return super().__call__(*args, **kwargs)
        call = self._call_case
        if is_traced() and tuple(unusual) not in self._cases:
            from shark_tk.interop.torch import dynamo

            call = dynamo.untraced(call)
        return call(tuple(unusual), args, kwargs)

    def _call_case(self, unusual: tuple[str, ...], args: Any, kwargs: Any) -> Any:
        if unusual not in self._cases:
            self._add_case(unusual)
        kernel, present = self._cases[unusual]
        found = kernel(*args, **kwargs)
        gradients = iter(found if sum(present) > 1 else [found])
        results = [next(gradients) if is_present else None for is_present in present]
        return results[0] if len(results) == 1 else tuple(results)

    def _add_case(self, unusual: tuple[str, ...]) -> None:
        launcher, present = self._case(unusual)
        self._cases[unusual] = Kernel(launcher), present

    def _case(self, unusual: tuple[str, ...]) -> tuple[BackwardLauncher, list[bool]]:
        """The launcher, and for each result whether that gives it."""
        from shark_tk.jit.backward import backward_of
        from shark_tk.jit.derivatives import float_names

        signature = self._signature
        integers = dtype_variables(x for x in self._varying if f"{x.name} integer" in unusual)
        floats = float_names(signature.parameters, integers)
        if self._wrt and (others := [x for x in self._wrt if x not in floats]):
            raise BadTypeError(f"`{others[0]}` is not a float in this call, so it has no gradient")
        listed = [x for x in self._wanted if x in floats]
        present = [f"{x} absent" not in unusual for x in listed]
        wanted = tuple(x for x, is_present in zip(listed, present, strict=True) if is_present)
        outputs = tuple(x.name for x in signature.returned if x.name in floats)
        if not (wanted and outputs):
            part = "output" if wanted else "input"
            raise BadTypeError(f"`{signature.name}` has no float {part}, and so no gradient")
        return backward_of(launcher_of(self._forward), wanted, outputs), present

    def bind(self, constants: Mapping[Any, Any], *, on: str | None = None) -> Kernel:
        """The backward of the kernel with these `constants`, which hold `on` some targets."""
        if is_traced():
            return super().bind(constants, on=on)
        return VjpKernel(self._forward.bind(constants, on=on), self._wrt)

    def export(
        self,
        path: str | os.PathLike[str],
        target: str | None = None,
        *,
        variants: Mapping[Any, Any] | None = None,
    ) -> None:
        """It takes a `path`, a `target` and `variants` as any kernel does, but has one variant."""
        from shark_tk.export.backwards import export_backward

        export_backward(self._launcher, path, target, variants)


def arguments_of(kernel: VjpKernel) -> tuple[Kernel, tuple[str, ...] | None]:
    """What `tk.vjp` was given."""
    return kernel._forward, kernel._wrt
