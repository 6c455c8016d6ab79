"""All that knows JAX. This file never imports it. A plain launch on its arrays uses only DLPack."""

from __future__ import annotations

from sys import modules
from typing import Any


def has_tracer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call is inside one of JAX's transformations."""
    tracer = getattr(modules.get("jax.core"), "Tracer", None)
    return tracer is not None and any(isinstance(x, tracer) for x in (*args, *kwargs.values()))
