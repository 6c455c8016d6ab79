"""What a call in instrumented code reads and writes.

Instrumented functions report for themselves. The built-ins here are known to look no deeper than a
container's items. Anything else is taken to read, and perhaps change, all that it is given.
"""

from __future__ import annotations

import builtins
import functools
import io
import logging
import operator
import os
import sys
import warnings
from collections.abc import Callable
from contextvars import Context
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any, TypeAlias

import numpy as np

from shark_tk.lang.flow import functions, identity, keys, objects, statements
from shark_tk.lang.operators import Operators
from shark_tk.lang.state.reachability import CLASS, SHAPE, is_mutable_class, is_stateless
from shark_tk.lang.state.recorder import OUTSIDE, Flow, current
from shark_tk.lang.state.storage import CONTAINERS, MISSING, Contents, Field, Position

Thunk: TypeAlias = Callable[[], Any]

_ITERATING = enumerate, zip, list, tuple, iter, next, reversed
_KEYED_BY_ARGUMENT = "get", "pop", "setdefault", "__contains__", "__getitem__"
_ADDING = "append", "appendleft", "insert", "add"
_EXTENDING = "extend", "extendleft", "update"
_SHALLOW = "keys", "values", "items", "copy", "__len__", "__iter__"
_REARRANGING = "pop", "popleft", "popitem", "reverse", "rotate", "move_to_end"
_LOGGING = "debug", "info", "warning", "error", "exception", "critical", "log"
_ONLY_READING = "builtins", "math", "itertools"  # modules whose functions change no argument


def call(flow: Flow | None, function: Any, /, *args: Any, **options: Any) -> Thunk:
    """The caller calls the result, so that its own frame is the one that the function sees."""
    if not callable(function):
        return function  # type: ignore[no-any-return]  # Python's own error follows
    if recorder := current.get():
        for value in (*args, *options.values()):
            recorder.age(value)
    if (known := _known(flow, function, args, options)) is not None:
        return known
    if (instrumented := functions.instrumented(function)) is not None:
        objects.commit(flow)
        return functools.partial(instrumented, *args, **options)
    replacement = statements.replacement(function)
    if function is builtins.map or function is functools.reduce:
        objects.commit(flow)
        args = tuple(callee(x) if not n else x for n, x in enumerate(args))
        objects.read_deeply([*args[1:], *options.values()], None)
    elif function is builtins.any or function is builtins.all:
        args = tuple(objects.as_iterable(x, flow) for x in args)
        objects.commit(flow)
    else:
        note_opaque_call(flow, function, args, options)
    return functools.partial(replacement, *args, **options)


def callee(function: Any) -> Any:
    """For a call that Python makes itself, such as a decorator's."""
    return functools.partial(_call_now, function)


def _call_now(function: Any, /, *args: Any, **options: Any) -> Any:
    return call(None, function, *args, **options)()


def note_opaque_call(flow: Flow | None, function: Any, args: Any, options: Any) -> None:
    arguments, module = [*args, *options.values()], getattr(function, "__module__", None)
    for table in arguments if len(arguments) == 1 else ():
        keys.check_distinct(table)
    if isinstance(function, FunctionType) and functions.is_internal(function):
        # A function that is given to one of ours, such as a loop's body, runs instrumented.
        objects.commit(flow)
        objects.read_deeply([x for x in arguments if not isinstance(x, FunctionType)], None)
    else:
        may_write = module not in _ONLY_READING or function is builtins.next
        objects.read_deeply([function, *arguments], flow, may_write=may_write)


def _known(flow: Flow | None, function: Any, args: Any, options: dict[str, Any]) -> Thunk | None:
    if _is_output(function):
        objects.read_deeply([options.get("file")], flow or Flow(), may_write=True)
        return functools.partial(statements.replacement(function), *args, **options)
    if function is os.getenv and (recorder := current.get()):
        recorder.meet(os.environ, OUTSIDE)
        objects.read_deeply([os.environ], flow)
    cls = type(function)
    if cls in (MethodWrapperType, WrapperDescriptorType) and not options:
        bound = (function.__self__, *args) if cls is MethodWrapperType else args
        if found := _special_method(flow, function.__objclass__, function.__name__, bound):
            return found
    if cls in (BuiltinMethodType, MethodWrapperType):
        owner = function.__self__
        if isinstance(owner, (*CONTAINERS, *keys.KEYED)):
            return _container_method(flow, function, owner, list(args), options)
        if isinstance(owner, io.IOBase) and type(owner) not in (io.StringIO, io.BytesIO):
            objects.read(Position(owner), flow)
    if cls is type or cls is BuiltinMethodType:
        return _built_in(flow, function, args, options)
    return None


def _is_output(function: Any) -> bool:
    """What it reads cannot affect the kernel."""
    if function is builtins.print or function is warnings.warn:
        return True
    if type(function) is FunctionType:
        return function.__globals__ is vars(logging) and function.__name__ in _LOGGING
    if type(function) not in (BuiltinMethodType, MethodType):
        return False
    owner, is_writing = function.__self__, function.__name__ in ("write", "flush")
    if isinstance(owner, io.IOBase):
        return is_writing and type(owner) not in (io.StringIO, io.BytesIO)
    is_logger = isinstance(owner, logging.Logger | logging.LoggerAdapter)
    return is_logger and function.__name__ in _LOGGING


def _special_method(flow: Flow | None, cls: type, name: str, args: Any) -> Thunk | None:
    """As in `object.__setattr__(self, name, value)`, which a class's own hook ends with."""
    if name == "__getattribute__" and len(args) == 2:
        return functools.partial(objects.get_plainly, args[0], args[1], flow)
    if name == "__setattr__" and len(args) == 3:
        owner, attribute, value = args
        return functools.partial(
            objects.set_plainly, owner, attribute, value, flow, vars(cls)[name]
        )
    if name == "__init__" and cls is object:
        return functools.partial(object.__init__, *args)
    return None


def _built_in(flow: Flow | None, function: Any, args: Any, options: dict[str, Any]) -> Thunk | None:
    if any(function is x for x in _ITERATING):
        count = len(args) if function is zip else 1
        if function is next or function is reversed or (function is iter and len(args) > 1):
            for value in args[:1]:
                objects.read_items(value, flow)
        else:
            args = [objects.as_iterable(x, flow) for x in args[:count]] + list(args[count:])
        if any(issubclass(type(x), Operators) for x in args):
            objects.commit(flow)
        return functools.partial(function, *args, **options)
    if function is set or function is frozenset or function is dict:
        note_opaque_call(flow, function, args, options)
        return lambda: _checked(function(*args, **options))
    if options:
        return None
    if (function is sys.setprofile or function is sys.settrace) and args and callable(args[0]):
        # Python calls it in the middle of our own code, where nothing must be recorded.
        return functools.partial(function, lambda *event: Context().run(args[0], *event))
    if function is operator.is_ or function is operator.is_not:
        return lambda: identity.is_(*args) is (function is operator.is_)
    if function is operator.contains and len(args) == 2:
        return functools.partial(identity.contains, args[1], args[0])
    if function is operator.getitem and len(args) == 2 and not is_stateless(args[0]):
        return functools.partial(objects.get_item, args[0], args[1], flow)
    if len(args) in (2, 3) and isinstance(args[1], str):
        return _by_name(flow, function, *args)
    if function is isinstance or (len(args) == 1 and function in (type, id, callable)):
        if args and not is_stateless(args[0]) and is_mutable_class(type(args[0])):
            objects.read(Field(args[0], CLASS), flow)
        return functools.partial(function, *args)
    if len(args) == 1 and function is len:
        return _length(flow, args[0])
    if len(args) == 1 and function is hash:
        objects.read_deeply(args, flow)
        return functools.partial(keys.hash_of, args[0])
    if len(args) == 1 and function is vars and hasattr(args[0], "__dict__"):
        return functools.partial(objects.get_attribute, args[0], "__dict__", flow)
    return None


def _checked(table: Any) -> Any:
    if isinstance(table, dict):
        keys.note_display(table)
    return table


def _by_name(flow: Flow | None, function: Any, owner: Any, name: str, *rest: Any) -> Thunk | None:
    if function is setattr and rest:
        return functools.partial(objects.set_attribute, owner, name, rest[0], flow)
    if function is delattr and not rest:
        return functools.partial(objects.set_attribute, owner, name, MISSING, flow)
    if function is not getattr and (function is not hasattr or rest):
        return None

    def get() -> Any:
        try:
            value = objects.get_attribute(owner, name, flow)
        except AttributeError:
            if function is getattr and not rest:
                raise
            return rest[0] if rest else False
        return value if function is getattr else True

    return get


def _length(flow: Flow | None, value: Any) -> Thunk:
    if not is_stateless(value):
        if isinstance(hook := objects.member_of(value, "__len__", flow), FunctionType):
            return functools.partial(objects.run, hook, flow, value)
        if isinstance(value, np.ndarray):
            objects.read(Field(value, SHAPE), flow)
        else:
            objects.read_items(value, flow)
    return functools.partial(len, value)


def _container_method(
    flow: Flow | None, method: Any, owner: Any, args: list[Any], options: dict[str, Any]
) -> Thunk | None:
    name, is_mutable = method.__name__, isinstance(owner, CONTAINERS)
    if args and isinstance(owner, keys.KEYED):
        if name in ("setdefault", "add", "__setitem__"):
            args[0] = keys.stored(owner, args[0])
        elif name in (*_KEYED_BY_ARGUMENT, "remove", "discard"):
            args[0] = keys.looked_up(owner, args[0])
        elif isinstance(owner, keys.SETS) and isinstance(args[0], (*keys.KEYED, list, tuple)):
            keys.check_distinct(owner, args[0])
    if isinstance(owner, dict) and name in _KEYED_BY_ARGUMENT and args:
        objects.read_deeply(args[:1], flow)
        if name == "__getitem__":
            return functools.partial(objects.get_item_plainly, owner, args[0], flow)
        objects.read(objects.entry_of(owner, args[0]), flow)
        if name in ("pop", "setdefault"):
            objects.update(objects.entry_of(owner, args[0]), flow)
    elif is_mutable and name in (*_ADDING, *_EXTENDING):
        if name in _EXTENDING:
            for source in args:
                _read_source(source, flow)
        objects.read_deeply(args[: name in ("add", "insert")], flow)
        objects.update(Contents(owner), flow)
    elif is_mutable and name in (*_SHALLOW, *_REARRANGING):
        objects.read_deeply(args, flow)
        objects.read_items(owner, flow)
        if name in _REARRANGING:
            objects.update(Contents(owner), flow)
    elif is_mutable and name == "clear":
        if recorder := current.get():
            recorder.overwrite(Contents(owner), flow)
    else:
        objects.read_deeply([owner, *args, *options.values()], flow, may_write=True)
    return functools.partial(method, *args, **options)


def _read_source(value: Any, flow: Flow | None) -> None:
    if type(value) in (list, tuple, dict):
        objects.read_items(value, flow)
    else:
        objects.read_deeply([value], flow, may_write=True)
