"""Decides how to make each call in instrumented code, and records what the call touches.

A callee is one of three kinds. A Python function with source is instrumented, and reports for
itself. A built-in that is modelled here is known to touch only certain storages. Anything else is
opaque, and is assumed to read, and perhaps change, all that its arguments reach.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import math
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from contextvars import Context
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, TypeAlias

import numpy as np

from shark_tk.errors import is_internal
from shark_tk.lang.control_flow import statements
from shark_tk.lang.control_flow.rewrite import LOGGING
from shark_tk.lang.control_flow.statements import Thunk, is_traced
from shark_tk.lang.diagnostics import refuse_function
from shark_tk.lang.instrumentation.instrument import instrumented_function
from shark_tk.lang.operators import SymbolicValue
from shark_tk.lang.ops import pointwise
from shark_tk.lang.ops.arguments import as_sequence
from shark_tk.lang.state import keys, protocols, storage
from shark_tk.lang.state.provenance import is_instrumented, is_library
from shark_tk.lang.state.reachability import CLASS, METADATA, is_mutable_class, is_stateless
from shark_tk.lang.state.recorder import BEFORE_TRACE, Deferred, DeferredReads, active_recorder
from shark_tk.lang.tile import as_tile, known_value
from shark_tk.lang.tracing.builder import active_builder

Options: TypeAlias = dict[str, Any]  # the keyword arguments of a call

# Built-ins that look no deeper than the items of their arguments.
_ITERATING = enumerate, zip, list, tuple, iter, next, reversed
# Methods of the built-in containers, by what they touch.
_KEYED_BY_ARGUMENT = "get", "pop", "setdefault", "__contains__", "__getitem__"
_ADDING = "append", "appendleft", "insert", "add"
_EXTENDING = "extend", "extendleft", "update"
_SHALLOW = "keys", "values", "items", "copy", "__len__", "__iter__"
_REARRANGING = "pop", "popleft", "popitem", "reverse", "rotate", "move_to_end"
_DESCRIBING = "size", "numel", "nelement", "dim", "element_size", "is_floating_point"  # of arrays
_DRAWING = "rand", "normal", "bernoulli", "multinomial", "poisson"  # prefixes of PyTorch's samplers
_DESCRIBING_FILE = "isatty", "fileno", "readable", "writable", "seekable"
_ONLY_READING = "builtins", "math", "itertools"  # modules whose functions change no argument
_ARRAY_MAKERS = np.arange, np.empty, np.full, np.ones, np.zeros
_CONTEXT_MANAGER = contextlib.contextmanager(lambda: iter(())).__code__


def call(deferred: Deferred, function: Any, /, *args: Any, **options: Any) -> Thunk:
    """Prepare a call, and return a thunk that makes it.

    The instrumented code calls the thunk itself, so that a callee which looks at its caller's frame
    sees the user's.
    """
    if not callable(function):
        return function  # type: ignore[no-any-return]  # calling it raises Python's error
    if recorder := active_recorder.get():
        for value in (*args, *options.values()):
            recorder.note_birth(value)
    is_unbound = type(function) is MethodDescriptorType  # as in `dict.get(table, key)`
    if is_unbound and args and isinstance(args[0], function.__objclass__):
        function, args = function.__get__(args[0]), args[1:]
    if (known := _modeled_call(deferred, function, args, options)) is not None:
        return known
    if (instrumented := _instrumented(function)) is not None:
        if recorder and _takes_deferred_reads(instrumented):
            recorder.arguments = deferred
        else:
            protocols.commit(deferred)
        return functools.partial(instrumented, *args, **options)
    if function is builtins.map or function is functools.reduce:
        protocols.commit(deferred)
        args = (*map(_Callback, args[:1]), *args[1:])
        for source in args[1:] if function is builtins.map else args[1:2]:
            protocols.read_items(source, None)
    elif function is builtins.any or function is builtins.all:
        args = tuple(protocols.as_iterable(x, deferred) for x in args)
        protocols.commit(deferred)
    else:
        return _opaque_call(deferred, function, args, options)
    return functools.partial(_overload_of(function), *args, **options)


def _takes_deferred_reads(function: Any) -> bool:
    """Whether a function begins with `enter_function`, which hands the reads to its parameters.

    Then a call such as `log(count)` need not commit them.
    """
    code = getattr(function, "__code__", None)
    is_def = code is not None and is_instrumented(code) and code.co_name != "<lambda>"
    return is_def and not inspect.isgeneratorfunction(function)


def callee(function: Any) -> Any:
    """Route a call that Python makes by itself, such as a decorator's, through `call`."""
    return functools.partial(_call_now, function)


def _call_now(function: Any, /, *args: Any, **options: Any) -> Any:
    return call(None, function, *args, **options)()


class _Callback:
    """Wraps a function for `map` or `reduce`, so that each call of it goes through `call`.

    Unlike the result of `callee`, it counts as stateless. So a read of the `map` object does not
    count as a read of all that the function reaches.
    """

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return _call_now(self._function, *args)


# Callables that can be instrumented


def traceable(function: Any) -> Any:
    """What to call in place of the user's callable, whether or not that can be instrumented."""
    if recorder := active_recorder.get():
        recorder.note_birth(function)
    return _instrumented(function) or callee(function)


def _instrumented(function: Any) -> Any:
    """The instrumented version of any callable, or None if it is opaque."""
    cls = type(function)
    if cls is FunctionType and function.__code__ is _CONTEXT_MANAGER:
        if recorder := active_recorder.get():
            recorder.note_birth(function.__wrapped__, recorder.birth_time(function))
        generator = _instrumented(function.__wrapped__)
        return generator and contextlib.contextmanager(generator)
    if cls is FunctionType:
        return instrumented_function(function)
    if is_stateless(function):
        return None
    if cls is MethodType:
        method = _instrumented(function.__func__)
        return method and MethodType(method, function.__self__)
    if cls is functools.partial:
        protocols.read(storage.Contents(function.keywords), None)
        return functools.partial(traceable(function.func), *function.args, **function.keywords)
    call = protocols.type_attribute(function, "__call__")
    if call is vars(type)["__call__"] and is_mutable_class(function):
        is_users = not is_library(function.__module__)
        is_plain = isinstance(protocols.lookup(function, "__init__"), FunctionType)
        return functools.partial(_construct, function) if is_users and is_plain else None
    method = _instrumented(call) if isinstance(call, FunctionType) else None
    return method and MethodType(method, function)


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`cls(*args, **kwargs)`, with `__new__` and `__init__` instrumented."""
    new = protocols.get_attribute(cls, "__new__", None)
    instance = (new if new is object.__new__ else traceable(new))(cls, *args, **kwargs)
    if isinstance(instance, cls):
        init = protocols.type_attribute(instance, "__init__")
        if _only_sets_fields(init, type(instance)):
            protocols.read_reachable([init], None, may_write=True)  # for its default factories
        else:
            init = traceable(init)
        init(instance, *args, **kwargs)
    return instance


def _only_sets_fields(init: Any, cls: type) -> bool:
    """Whether `init` is a dataclass's generated one, and runs no other code on its arguments."""
    is_generated = isinstance(init, FunctionType) and init.__code__.co_filename == "<string>"
    if not (is_generated and dataclasses.is_dataclass(cls)) or hasattr(cls, "__post_init__"):
        return False
    # A user's class from `exec` has the same file name, but a different qualified name.
    if not init.__code__.co_qualname.startswith("__create_fn__"):
        return False
    members = (inspect.getattr_static(cls, x.name, None) for x in dataclasses.fields(cls))
    has_setters = any(hasattr(x, "__set__") for x in members if not inspect.ismemberdescriptor(x))
    is_frozen = cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return not has_setters and (is_frozen or cls.__setattr__ is object.__setattr__)


# Opaque calls


def _opaque_call(deferred: Deferred, function: Any, args: Any, options: Options) -> Thunk:
    arguments, module = [*args, *options.values()], getattr(function, "__module__", None)
    if len(arguments) == 1:
        keys.check_distinct(arguments[0])
    if isinstance(function, FunctionType) and is_internal(function.__code__.co_filename):
        # A function that is given to one of ours, such as a loop's body, runs instrumented.
        protocols.commit(deferred)
        data = [x for x in arguments if not isinstance(x, FunctionType)]
        end = protocols.read_reachable(data, None)
    elif _only_stores_arguments(function, args):
        protocols.commit(deferred)
        end = protocols.read_reachable([function], None)
    else:
        may_write = module not in _ONLY_READING or function is builtins.next
        end = protocols.read_reachable([function, *arguments], deferred, may_write=may_write)
    thunk = functools.partial(_overload_of(function), *args, **options)
    if end is not None:  # the caller drops the thunk as soon as the call returns, which runs `end`
        weakref.finalize(thunk, end)
    return thunk


def _only_stores_arguments(function: Any, args: Any) -> bool:
    """Whether the call makes a plain record, such as a named tuple, without reading its fields."""
    if (function is SimpleNamespace and not args) or function is functools.partial:
        return True
    new = getattr(function, "__new__", None) if isinstance(function, type) else None
    is_named_tuple = str(getattr(new, "__module__", "")).startswith("namedtuple_")
    return is_named_tuple and function.__init__ is object.__init__


# Built-ins whose reads and writes are known


def _modeled_call(deferred: Deferred, function: Any, args: Any, options: Options) -> Thunk | None:
    """A thunk for a call whose reads and writes are known, or None for any other call."""
    if is_output(function):
        protocols.read_reachable([options.get("file")], deferred or DeferredReads(), may_write=True)
        recorder = active_recorder.get()
        if recorder and recorder.is_dry_run and function.__name__ in (*LOGGING, "warn"):
            return lambda: None
        return functools.partial(_overload_of(function), *args, **options)
    if (array := _described_array(function, args)) is not None:
        protocols.read(storage.Field(array, METADATA), deferred)
        return functools.partial(function, *args, **options)
    if getattr(function, "__module__", None) == "torch" and "generator" not in options:
        _note_torch_draw(function, deferred)
    if function is os.getenv and (recorder := active_recorder.get()):
        recorder.note_birth(os.environ, BEFORE_TRACE)
        protocols.read_reachable([os.environ], deferred)
    cls = type(function)
    if cls in (MethodWrapperType, WrapperDescriptorType) and not options:
        bound = (function.__self__, *args) if cls is MethodWrapperType else args
        if found := _special_method(deferred, function.__objclass__, function.__name__, bound):
            return found
    if cls in (BuiltinMethodType, MethodWrapperType):
        owner = function.__self__
        if isinstance(owner, (*storage.CONTAINERS, *keys.KEYED)):
            return _container_method(deferred, function, list(args), options)
        if isinstance(owner, io.IOBase) and type(owner) not in (io.StringIO, io.BytesIO):
            if function.__name__ in _DESCRIBING_FILE:
                return functools.partial(function, *args)
            protocols.read(storage.IteratorPosition(owner), deferred)
    if cls is type or cls is BuiltinMethodType:
        return _built_in_call(deferred, function, args, options)
    return None


def _note_torch_draw(function: Any, deferred: Deferred) -> None:
    """Record a draw from PyTorch's default generator. It has no guard, as all training moves it."""
    recorder = active_recorder.get()
    if recorder and getattr(function, "__name__", "").startswith(_DRAWING):
        generator = sys.modules["torch"].default_generator
        state = storage.OpaqueState(generator, lambda x: x.get_state().numpy().tobytes(), None)
        state.is_external = True
        recorder.note_birth(generator, BEFORE_TRACE)
        recorder.update(state, deferred)
        recorder.read(state, deferred)


def _described_array(function: Any, args: Any) -> Any:
    """The array, if the call asks only for its size or other metadata. Otherwise None."""
    if type(function) is BuiltinMethodType and function.__name__ in _DESCRIBING:
        array = function.__self__
    elif len(args) == 1 and any(function is x for x in (len, np.shape, np.ndim, np.size)):
        array = args[0]
    else:
        return None
    is_array = hasattr(type(array), "__dlpack__") and is_library(type(array).__module__)
    return array if is_array else None


def is_output(function: Any) -> bool:
    """Whether a function only prints or logs, so that what it reads cannot affect the kernel."""
    if function is builtins.print or function is warnings.warn:
        return True
    if type(function) is FunctionType:
        return function.__globals__ is vars(logging) and function.__name__ in LOGGING
    if type(function) not in (BuiltinMethodType, MethodType):
        return False
    owner, is_writing = function.__self__, function.__name__ in ("write", "flush")
    if isinstance(owner, io.IOBase):
        return is_writing and type(owner) not in (io.StringIO, io.BytesIO)
    is_logger = isinstance(owner, logging.Logger | logging.LoggerAdapter)
    return is_logger and function.__name__ in LOGGING


def _special_method(deferred: Deferred, cls: type, name: str, args: Any) -> Thunk | None:
    """Model a call such as `object.__setattr__(self, name, value)`, with which an override ends."""
    if name == "__getattribute__" and len(args) == 2:
        return functools.partial(protocols.default_getattr, args[0], args[1], deferred)
    if name == "__setattr__" and len(args) == 3:
        owner, attribute, value = args
        native = vars(cls)[name]
        return lambda: protocols.default_setattr(owner, attribute, value, deferred, native)
    if name == "__init__" and cls is object:
        return functools.partial(object.__init__, *args)
    return None


def _built_in_call(deferred: Deferred, function: Any, args: Any, options: Options) -> Thunk | None:
    if any(function is x for x in _ITERATING):
        count = len(args) if function is zip else 1
        if function is next or function is reversed or (function is iter and len(args) > 1):
            for value in args[:1]:
                protocols.read_items(value, deferred)
        else:
            args = [protocols.as_iterable(x, deferred) for x in args[:count]] + list(args[count:])
        if any(issubclass(type(x), SymbolicValue) for x in args):
            protocols.commit(deferred)
        return functools.partial(function, *args, **options)
    if function is dict and all(type(x) is dict for x in args):
        for source in args:
            protocols.read_items(source, deferred)
        return lambda: keys.check_new_dict(dict(*args, **options))
    if function is dict:
        thunk = _opaque_call(deferred, function, args, options)
        return lambda: keys.check_new_dict(thunk())
    if options:
        return None
    if (function is sys.setprofile or function is sys.settrace) and args and callable(args[0]):
        # Python calls a profiler inside our own code too. An empty context has no recorder.
        return functools.partial(function, lambda *event: Context().run(args[0], *event))
    if function is operator.is_ or function is operator.is_not:
        return lambda: statements.is_(*args) is (function is operator.is_)
    if function is operator.contains and len(args) == 2:
        return functools.partial(statements.contains, args[1], args[0])
    if function is operator.getitem and len(args) == 2 and not is_stateless(args[0]):
        return functools.partial(protocols.get_item, args[0], args[1], deferred)
    if len(args) in (2, 3) and isinstance(args[1], str):
        return _attribute_call(deferred, function, *args)
    if function is isinstance or (len(args) == 1 and function in (type, id, callable)):
        if args and not is_stateless(args[0]) and is_mutable_class(type(args[0])):
            protocols.read(storage.Field(args[0], CLASS), deferred)
        return functools.partial(function, *args)
    if len(args) == 1 and function is len:
        return _length(deferred, args[0])
    if len(args) == 1 and function is hash:
        protocols.read_reachable(args, deferred)
        return functools.partial(keys.hash_of, args[0])
    if len(args) == 1 and function is vars and hasattr(args[0], "__dict__"):
        return functools.partial(protocols.get_attribute, args[0], "__dict__", deferred)
    return None


def _attribute_call(
    deferred: Deferred, function: Any, owner: Any, name: str, *rest: Any
) -> Thunk | None:
    """Model `getattr`, `hasattr`, `setattr` and `delattr`."""
    if function is setattr and rest:
        return functools.partial(protocols.set_attribute, owner, name, rest[0], deferred)
    if function is delattr and not rest:
        return functools.partial(protocols.set_attribute, owner, name, storage.MISSING, deferred)
    if function is not getattr and (function is not hasattr or rest):
        return None

    def get() -> Any:
        try:
            value = protocols.get_attribute(owner, name, deferred)
        except AttributeError:
            if function is getattr and not rest:
                raise
            return rest[0] if rest else False
        return value if function is getattr else True

    return get


def _length(deferred: Deferred, value: Any) -> Thunk:
    if isinstance(value, SymbolicValue) and hasattr(type(value), "_length"):
        return value._length  # type: ignore[attr-defined, no-any-return]
    if not is_stateless(value):
        if isinstance(method := protocols.type_attribute(value, "__len__", deferred), FunctionType):
            return functools.partial(protocols.call_method, method, deferred, value)
        if type(value) is list:
            protocols.read(storage.ListLength(value), deferred)
        else:
            keys.check_distinct(value, is_counted=True)
            protocols.read_items(value, deferred)
    return functools.partial(len, value)


def _container_method(deferred: Deferred, method: Any, args: list[Any], options: Options) -> Thunk:
    owner, name = method.__self__, method.__name__
    is_mutable = isinstance(owner, storage.CONTAINERS)
    if args and isinstance(owner, keys.KEYED):
        if name in ("setdefault", "add", "__setitem__"):
            args[0] = keys.insertion_key(owner, args[0])
        elif name in (*_KEYED_BY_ARGUMENT, "remove", "discard"):
            args[0] = keys.lookup_key(owner, args[0], args[1] if args[1:] else None, deferred)
        elif isinstance(owner, keys.SETS) and isinstance(args[0], (*keys.KEYED, list, tuple)):
            keys.check_distinct(owner, args[0])
    if type(owner) is dict and name == "update" and not args:
        for key, value in options.items():
            protocols.note_store(protocols.entry_of(owner, key), value, deferred)
    elif isinstance(owner, dict) and name == "__setitem__" and len(args) == 2:
        protocols.note_store(protocols.entry_of(owner, args[0]), args[1], deferred)
    elif isinstance(owner, dict) and name in _KEYED_BY_ARGUMENT and args:
        # A symbol that is used as a key adds nothing to the program.
        if not isinstance(args[0], SymbolicValue):
            protocols.read_reachable(args[:1], deferred)
        if name == "__getitem__":
            return functools.partial(protocols.default_getitem, owner, args[0], deferred)
        protocols.read(protocols.entry_of(owner, args[0]), deferred)
        if name in ("pop", "setdefault"):
            protocols.update(protocols.entry_of(owner, args[0]), deferred)
    elif is_mutable and name in (*_ADDING, *_EXTENDING):
        if name in _EXTENDING:
            for source in args:
                _read_source(source, deferred)
        protocols.read_reachable(args[: name in ("add", "insert")], deferred)
        protocols.update(storage.Contents(owner), deferred)
    elif is_mutable and name in (*_SHALLOW, *_REARRANGING):
        protocols.read_reachable(args, deferred)
        protocols.read_items(owner, deferred)
        if name in _REARRANGING:
            protocols.update(storage.Contents(owner), deferred)
    elif is_mutable and name == "clear":
        if recorder := active_recorder.get():
            recorder.overwrite(storage.Contents(owner), deferred)
    else:
        protocols.read_reachable([owner, *args, *options.values()], deferred, may_write=True)
    return functools.partial(method, *args, **options)


def _read_source(value: Any, deferred: Deferred) -> None:
    if type(value) in (list, tuple, dict):
        protocols.read_items(value, deferred)
    else:
        protocols.read_reachable([value], deferred, may_write=True)


# Built-ins that take traced values


def _overload_of(function: Any) -> Any:
    """The version of a built-in that takes traced values, or else the function itself."""
    if function is builtins.range:
        return _range
    if function is builtins.min or function is builtins.max:
        return functools.partial(_min_or_max, function)
    if function is builtins.any or function is builtins.all:
        return functools.partial(statements.any_or_all, function)
    if type(function) is BuiltinMethodType and function.__self__ is math:
        return functools.partial(_on_numbers, "math", function)
    if any(function is maker for maker in _ARRAY_MAKERS):
        return functools.partial(_on_numbers, "np", function)
    if function is builtins.bool:
        return lambda value=False: statements.folded_truth(value)
    if function is builtins.print or function is builtins.breakpoint:
        builder = active_builder()
        return (lambda *_, **__: None) if builder and builder.is_dry_run else function
    return function


def _range(*bounds: Any) -> Any:
    return statements.range(*bounds) if any(map(is_traced, bounds)) else builtins.range(*bounds)


def _on_numbers(library: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call a function of `math` or NumPy, refusing traced arguments even in the debugger.

    The debugger has their values, but the same kernel would not compile.
    """
    if function is not math.prod:
        items = (x for arg in args for x in as_sequence(arg))
        if any(is_traced(x) and known_value(as_tile(x)) is None for x in items):
            refuse_function(library, function.__name__)
    return function(*args, **options)


def _min_or_max(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if options or not args:
        return function(*args, **options)
    items = list(args[0]) if len(args) == 1 else args
    if not any(map(is_traced, items)):
        return function(items)
    return functools.reduce(pointwise.minimum if function is min else pointwise.maximum, items)
