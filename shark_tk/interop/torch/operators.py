"""Each kernel's operator in `torch.ops.shark_tk`, which is defined when it is first needed."""

from __future__ import annotations

import functools
import json
import threading
import weakref
from collections.abc import Hashable, Sequence
from importlib import resources
from typing import Any

import torch
from torch.autograd.graph import increment_version

from shark_tk.errors import BadTypeError
from shark_tk.interop.torch import autograd, private, schema, vmap
from shark_tk.interop.torch.fake import fake_outputs
from shark_tk.interop.torch.naming import Names, operator_name, spell_bindings
from shark_tk.jit.launcher import Formula, Launcher

_LIBRARY = torch.library.Library("shark_tk", "FRAGMENT")
_NAMES: Names[Hashable] = Names()
_LOCK = threading.Lock()
# Each entry leaves this table as its aliases are defined.
_ALIASES = json.loads(resources.files(__package__).joinpath("aliases.json").read_text())
# An operator lasts as long as the process, since any graph may still name it.
OPERATORS: dict[str, Operator] = {}
_LATEST: weakref.WeakKeyDictionary[Launcher, Operator] = weakref.WeakKeyDictionary()


def call(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Launches through the operator, if the arrays are all tensors."""
    signature = launcher.signature
    values = launcher.in_order(args, kwargs)
    if not schema.are_tensors(signature, values):
        autograd.refuse_tangents(signature, values)
        autograd.refuse_wrapped_scalars(signature, values)
        return launcher.launch(args, kwargs)  # it refuses what it would get wrong
    encoded = schema.encode(signature, values, schema.spell_const)
    return operator_of(launcher).overload(*encoded)


def operator_call(
    launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    """The operator and its arguments, for `Kernel.torch_op`."""
    values = launcher.in_order(args, kwargs)
    if not schema.are_tensors(launcher.signature, values):
        raise BadTypeError(
            f"`{launcher.name}` is an operator only when its arrays are all PyTorch tensors"
        )
    encoded = schema.encode(launcher.signature, values, schema.spell_const)
    return operator_of(launcher).overload, encoded


def operator_of(launcher: Launcher) -> Operator:
    """A kernel's operator, which is defined if it is new.

    Kernels that `bind` made with equal constants share one. A new backward needs a new one.
    """
    formula, operator = launcher.backward.formula(), _LATEST.get(launcher)
    if operator is None or operator.formula is not formula:
        constants = spell_bindings(launcher), id(launcher.configs)
        key = launcher.definition, constants, formula, launcher.operator_name
        text = schema.schema_text(launcher.signature)
        name = _NAMES.name(key, lambda: operator_name(launcher, text))
        with _LOCK:
            if name not in OPERATORS:
                OPERATORS[name] = Operator(name, text, launcher, formula)
            operator = _LATEST[launcher] = OPERATORS[name]
    return operator


def define_aliases(operator: Operator) -> None:
    """Defines the names that release 0.1 gave a library operator, which its users' files hold.

    Those names are digests of bytecode, so the table has those of Python 3.11, 3.12, 3.13.0, later
    3.13, 3.14 and 3.15, each with and without `-OO`.
    """
    with _LOCK:
        for alias in _ALIASES.pop(operator.name, []):
            _LIBRARY.define(alias + operator.schema, tags=_tags(operator.launcher))
            _LIBRARY.impl(alias, operator.overload, "CompositeImplicitAutograd")


def _tags(launcher: Launcher) -> list[torch.Tag]:
    """No CUDA graph can hold a launch on IREE's stream, where loaded kernels run."""
    joins_stream = launcher.definition.can_compile
    return [torch.Tag.pt2_compliant_tag, *([] if joins_stream else [torch.Tag.cudagraph_unsafe])]


class Operator:
    """One operator, with its launch, its fake implementation, and its autograd and vmap rules."""

    def __init__(self, name: str, text: str, launcher: Launcher, formula: Formula | None) -> None:
        signature, qualified = launcher.signature, f"shark_tk::{name}"
        self.name, self.schema, self.launcher, self.formula = name, text, launcher, formula
        self._decoder = schema.Decoder(signature)
        mutated = {x.name for x in signature.mutated}
        self._written = [n for n, x in enumerate(signature.passed) if x.name in mutated]
        self._is_pure = bool(signature.returned) and not self._written
        _LIBRARY.define(name + self.schema, tags=_tags(launcher))
        _LIBRARY.impl(name, self._launch, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, self._fake, lib=_LIBRARY)
        self.overload = getattr(torch.ops.shark_tk, name).default
        gradient = autograd.Gradient(
            launcher, formula, lambda x, values: call(x, *x.as_call(values))
        )
        self._function = gradient.function(self.overload)
        # `register_autograd` would not work under `torch.func`, nor let us check the arguments.
        _LIBRARY.impl(name, self._autograd, "Autograd", with_keyset=True)
        torch.library.register_vmap(qualified, self._vmap, lib=_LIBRARY)

    def _autograd(self, keyset: Any, *encoded: Any) -> Any:
        """PyTorch calls it once for each level of differentiation, with that level's tensors."""
        signature, (values, _) = self.launcher.signature, self._decoder.decode(encoded)
        autograd.refuse_tangents(signature, values)
        if not self._is_pure:
            autograd.refuse_gradients(signature, values)
        elif torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in encoded):
            return private.apply_single_level(self._function, keyset, *encoded)
        result = private.call_below_autograd(self.overload, keyset, encoded)
        # The launch sees only the innermost tensors, but any level may have saved its own.
        increment_version([values[n] for n in self._written if values[n] is not None])
        return result

    def _launch(self, *encoded: Any) -> Any:
        values, constants = self._decoder.decode(encoded)
        for position in self._decoder.stand_ins:
            if isinstance(values[position], torch.Tensor):
                values[position] = values[position].detach()
        with schema.with_settings(constants):
            launch = _untraced_launch() if private.is_compiler_imported() else Launcher.run
            return launch(self.launcher.unchecked, values)

    def _fake(self, *encoded: Any) -> Any:
        values, constants = self._decoder.decode(encoded)
        outputs = fake_outputs(self.launcher, values, schema.read_constants(constants))
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _vmap(self, info: Any, dims: Sequence[int | None], *encoded: Any) -> tuple[Any, Any]:
        """The rule for `torch.vmap`: one launch, or else one for each item of the batch.

        Autograd records the launches on the tensors inside the batch, which have the true
        `requires_grad`. That of a batched tensor is always False.
        """
        pairs = list(zip(encoded, dims, strict=False))
        if not info.batch_size:
            outputs = [(x, 0) for x in _of_empty_batch(self.overload, pairs)]
        elif (found := self._map_launch(encoded, dims)) is not None:
            outputs = found
        else:
            count = int(info.batch_size)
            columns = [[x] * count if dim is None else _items(x, dim) for x, dim in pairs]
            results = [vmap.as_tuple(self.overload(*item)) for item in zip(*columns, strict=True)]
            outputs = [(torch.stack(items), 0) for items in zip(*results, strict=True)]
        if len(outputs) < 2:
            return outputs[0] if outputs else (None, None)
        return tuple(x for x, _ in outputs), tuple(dim for _, dim in outputs)

    def _map_launch(
        self, encoded: Sequence[Any], dims: Sequence[int | None]
    ) -> vmap.Outputs | None:
        (values, constants), own = self._decoder.decode(encoded), list(dims[: self._decoder.count])
        for position, stand_in in self._decoder.stand_ins.items():
            own[position] = dims[stand_in] if stand_in < len(encoded) else None

        def call_operator(launcher: Launcher, inner: Sequence[Any]) -> Any:
            arguments = list(schema.encode(launcher.signature, inner, schema.spell_const))
            arguments[len(inner)] = constants
            return operator_of(launcher).overload(*arguments)

        return vmap.map_launch(self.launcher, values, own, call_operator)


@functools.cache
def _untraced_launch() -> Any:
    """Keeps `torch.compile` out of a launch. This imports the compiler, which is slow."""
    return torch.compiler.disable(Launcher.run)


def _items(batch: torch.Tensor, dim: int) -> Sequence[torch.Tensor]:
    """The items of a batch. `unbind` has the cheaper backward, but a graph must use `select`.

    A graph saves the results of `unbind` beside their batch, which Inductor's backward overwrites
    while it still needs them. The results of `select` are taken from the batch again.
    """
    if private.dispatch_modes():
        return [batch.select(dim, n) for n in range(batch.shape[dim])]
    return batch.unbind(dim)


def _of_empty_batch(overload: Any, pairs: list[tuple[Any, int | None]]) -> list[torch.Tensor]:
    """The outputs for a batch with no items.

    A launch on zeros finds their shapes. It is detached, since its gradient could be NaN.
    """
    item = [x if dim is None else x.sum(dim, dtype=x.dtype) for x, dim in pairs]
    shown = vmap.as_tuple(overload(*(x.detach() if torch.is_tensor(x) else x for x in item)))
    # A sum of no elements joins each input to the outputs, and gives it a gradient of zeros.
    floats = [x for x, _ in pairs if torch.is_tensor(x) and x.is_floating_point()]
    zero = sum(x[None][:0].float().sum() for x in floats)
    outputs = [y[None][:0] for y in shown]
    return [(y.float() + zero).to(y.dtype) if y.is_floating_point() else y for y in outputs]
