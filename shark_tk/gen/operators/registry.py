"""Defines each kernel's operator in `torch.ops.shark_tk`, the first time that it is needed."""

from __future__ import annotations

import functools
import json
import threading
import weakref
from collections.abc import Hashable
from importlib import resources
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import increment_version

from shark_tk.gen.backward import Formula
from shark_tk.gen.launching import Launcher
from shark_tk.gen.operators import arguments, batching, context
from shark_tk.gen.operators.gradients import Gradient, refuse_gradients, refuse_tangents
from shark_tk.gen.operators.naming import Names, operator_name, spell_constants
from shark_tk.gen.operators.shapes import fake_outputs
from shark_tk.interop import torch_private
from shark_tk.ir.core import Role

if TYPE_CHECKING:
    from shark_tk.gen.kernels import Kernel

# A launch waits for PyTorch's stream and runs on another, so no CUDA graph can hold it.
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
_LIBRARY = torch.library.Library("shark_tk", "FRAGMENT")
_NAMES: Names[Hashable] = Names()
_LOCK = threading.Lock()
# Each entry leaves this table as its aliases are defined.
_ALIASES = json.loads(resources.files(__package__).joinpath("aliases.json").read_text())
# An operator lasts as long as the process, since any graph may still name it.
OPERATORS: dict[str, Operator] = {}
_LATEST: weakref.WeakKeyDictionary[Kernel, Operator] = weakref.WeakKeyDictionary()


def operator_of(kernel: Kernel) -> Operator:
    """Kernels that `bind` made with equal constants share one. A new backward gets a new one."""
    formula, operator = kernel._backward.formula(), _LATEST.get(kernel)
    if operator is None or operator.formula is not formula:
        layers = tuple((on, spell_constants(values)) for on, values in kernel._bound.layers)
        key = kernel._definition, layers, id(kernel._configs()), formula, kernel._operator_name
        name = _NAMES.name(key, lambda: operator_name(kernel, arguments.schema(kernel._definition)))
        with _LOCK:
            if name not in OPERATORS:
                OPERATORS[name] = Operator(name, kernel, formula)
            operator = _LATEST[kernel] = OPERATORS[name]
    return operator


def define_aliases(operator: Operator) -> None:
    """Release 0.1 named the library's operators by digests, which its users' files hold.

    The digests cover bytecode, so the table has those of Python 3.11, 3.12, 3.13.0, later 3.13,
    3.14 and 3.15, each with and without `-OO`.
    """
    with _LOCK:
        for alias in _ALIASES.pop(operator.name, []):
            _LIBRARY.define(alias + operator.schema, tags=_TAGS)
            _LIBRARY.impl(alias, operator.overload, "CompositeImplicitAutograd")


class Operator:
    def __init__(self, name: str, kernel: Kernel, formula: Formula | None) -> None:
        definition, qualified = kernel._definition, f"shark_tk::{name}"
        self.name, self.formula, self.schema = name, formula, arguments.schema(definition)
        self.definition = definition
        self._kernel, self._decoder = kernel, arguments.Decoder(definition)
        passed = [x.declaration for x in definition.passed]
        self._keywords = [x.name for x in passed if x.kind is x.KEYWORD_ONLY]
        roles = [x.role for x in definition.passed]
        self._written = [n for n, role in enumerate(roles) if role not in (None, Role.INPUT)]
        has_outputs = any(x.role is Role.OUTPUT for x in definition.provided)
        self._is_pure = has_outputs and not self._written
        _LIBRARY.define(name + self.schema, tags=_TAGS)
        _LIBRARY.impl(name, self._launch, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, self._fake, lib=_LIBRARY)
        self.overload = getattr(torch.ops.shark_tk, name).default
        self._function = Gradient(definition, formula, self._decoder).function(self.overload)
        # `register_autograd` would not work under `torch.func`, nor let us check the arguments.
        _LIBRARY.impl(name, self._autograd, "Autograd", with_keyset=True)
        rule = functools.partial(batching.launch_each, definition, self.overload)
        torch.library.register_vmap(qualified, rule, lib=_LIBRARY)

    def _autograd(self, keyset: Any, *encoded: Any) -> Any:
        """PyTorch calls it once for each level of differentiation, with that level's tensors."""
        definition, (values, _) = self.definition, self._decoder.decode(encoded)
        refuse_tangents(definition, values)
        if not self._is_pure:
            refuse_gradients(definition, values)
        elif torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in encoded):
            return torch_private.apply_single_level(self._function, keyset, *encoded)
        result = torch_private.call_below_autograd(self.overload, keyset, encoded)
        # The launch sees only the innermost tensors, but any level may have saved its own.
        increment_version([values[n] for n in self._written if values[n] is not None])
        return result

    def _launch(self, *encoded: Any) -> Any:
        values, constants = self._decoder.decode(encoded)
        for position in self._decoder.stand_ins:
            if isinstance(values[position], torch.Tensor):
                values[position] = values[position].detach()
        split = len(values) - len(self._keywords)
        keywords = dict(zip(self._keywords, values[split:], strict=True))
        with context.applied(constants):
            return _launcher()(self._kernel, *values[:split], **keywords)

    def _fake(self, *encoded: Any) -> Any:
        values, constants = self._decoder.decode(encoded)
        outputs = fake_outputs(self._kernel, values, context.read(constants))
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _launcher() -> Any:
    """`torch.compile` must not trace a launch. Telling it so would import it, which is slow."""
    if not torch_private.is_compiler_imported():
        return Launcher.__call__
    from shark_tk.gen.operators.dynamo import launch_untraced

    return launch_untraced
