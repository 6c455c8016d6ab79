"""Defines each kernel's operator in `torch.ops.shark_tk`, the first time that it is needed."""

from __future__ import annotations

import functools
import json
import sys
import threading
import weakref
from collections.abc import Hashable
from importlib import resources
from typing import TYPE_CHECKING, Any

import torch
from torch._library.autograd import Info, make_autograd_impl

from shark_tk.gen.backward import Formula
from shark_tk.gen.launching import Launcher
from shark_tk.gen.operators import arguments, context, transforms
from shark_tk.gen.operators.gradients import Gradient, refuse_gradients, refuse_tangents
from shark_tk.gen.operators.naming import Names, operator_name, spell_constants
from shark_tk.gen.operators.shapes import fake_outputs
from shark_tk.ir.core import Role

if TYPE_CHECKING:
    from shark_tk.gen.kernels import Kernel

# A launch waits for PyTorch's stream and runs on another, so no CUDA graph can hold it.
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
_LIBRARY = torch.library.Library("shark_tk", "FRAGMENT")
_NAMES: Names[Hashable] = Names()
_LOCK = threading.Lock()
_ALIASES = json.loads(
    resources.files(__package__).joinpath("aliases.json").read_text()
)  # to define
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
            _LIBRARY.impl(alias, operator, "CompositeImplicitAutograd")


class Operator:
    def __init__(self, name: str, kernel: Kernel, formula: Formula | None) -> None:
        definition, qualified = kernel._definition, f"shark_tk::{name}"
        self.name, self.formula, self.schema = name, formula, arguments.schema(definition)
        self._kernel, self._decoder = kernel, arguments.Decoder(definition)
        passed = [x.declaration for x in definition.passed]
        self._keywords = [x.name for x in passed if x.kind is x.KEYWORD_ONLY]
        mutates = any(x.role not in (None, Role.INPUT) for x in definition.passed)
        self._is_pure = not mutates and any(x.role is Role.OUTPUT for x in definition.provided)
        _LIBRARY.define(name + self.schema, tags=_TAGS)
        _LIBRARY.impl(name, self._launch, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, self._fake, lib=_LIBRARY)
        self.overload = getattr(torch.ops.shark_tk, name).default
        self._gradient = gradient = Gradient(definition, formula, self._decoder)
        # `register_autograd` does this too, but then nothing could look at the arguments first.
        self._record = make_autograd_impl(
            self.overload, Info(gradient.backward, gradient.setup_context)
        )
        _LIBRARY.impl(name, self._autograd, "Autograd", with_keyset=True)
        if self._is_pure:
            rule = functools.partial(transforms.launch_each, self.overload)
            torch.library.register_vmap(qualified, rule, lib=_LIBRARY)

    def __call__(self, *encoded: Any) -> Any:
        if self._is_pure and torch._C._are_functorch_transforms_active():
            return transforms.apply(self.overload, self._gradient, encoded)
        return self.overload(*encoded)

    def _autograd(self, keyset: Any, *encoded: Any) -> Any:
        values, _ = self._decoder.decode(encoded)
        refuse_tangents(self._kernel._definition, values)
        if not self._is_pure:
            refuse_gradients(self._kernel._definition, values)
        return self._record(keyset, *encoded)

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
    if "torch._dynamo" not in sys.modules:
        return Launcher.__call__
    from shark_tk.gen.operators.dynamo import launch_untraced

    return launch_untraced
