"""Runs one script's kernel compiled, in the debugger and on NumPy. All must agree exactly."""

import ast
import contextlib
import hashlib
import linecache
import re
import traceback
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl
from tests.devices import GPUS, VENDORS, DeviceView
from tests.fuzz import oracle
from tests.fuzz.guarded import Guarded, GuardedView
from tests.schedules import vectorizing_always

_VARIED_LAUNCHES = 2
_HUGE = [2**63 - 1, -(2**63), 2**63 - 4, 2**32, 2**32 + 1, 2**31, -(2**31), -(2**32), 2**62]
# The refusals that the language allows a kernel which the debugger runs. The last two are a GPU's.
REFUSALS = "needs a constant shape", "must be held in shared memory", "the threads' own memory"


@dataclass
class Outcome:
    verdict: str  # "agreed", "refused", "invalid" or "failed"
    detail: str = ""
    launches: int = 0
    changed: int = 0  # how many elements the launches changed


def compare(script):
    module = execute(script)
    with vectorizing_always() if module.get("ALWAYS_IN_LANES") else contextlib.nullcontext():
        return _compare(script, module)


def _compare(script, module):
    outcome, context = Outcome("agreed"), _context(module["TARGET"])
    for number, wanted in enumerate(module["SIZES"]):
        # A symbol that became a constant keeps its value, as a new one would cost a compile.
        sizes = wanted | {str(sym): n for x in context.launches for sym, n in x.constants.items()}
        arguments = draw_arguments(script, sizes, np.random.default_rng([module["SEED"], number]))
        expected = _copies(arguments)
        try:
            with tk.gen.DebugLaunchContext(), warnings.catch_warnings(action="ignore"):
                module["kernel"](**expected)
        except tk.Error:
            return Outcome("invalid", traceback.format_exc(limit=-1))
        try:
            with context:
                fault = _launch(module["kernel"], arguments, expected, number)
            if module["TARGET"] in VENDORS and not fault:  # their own path is compiled apart
                with tk.gen.LaunchContext(device=module["TARGET"]):
                    fault = _launch(module["kernel"], arguments, expected, number)
            outcome.launches += 1
        except Exception as error:
            if isinstance(error, tk.Error) and any(x in str(error) for x in REFUSALS):
                return Outcome("refused", str(error))
            fault = f"{type(error).__name__}\n{traceback.format_exc(limit=-6)}"
        fault = fault or _check_on_numpy(script, sizes, arguments, expected)
        if not fault and number < module.get("VARIED_LAUNCHES", _VARIED_LAUNCHES):
            fault = _check_varied(script, sizes, arguments, module, number)
        if fault:
            outcome.verdict, outcome.detail = "failed", f"{fault}\nwith {sizes}"
            break
        outcome.changed += sum(int(_differs(x, arguments[n]).sum()) for n, x in expected.items())
    return outcome


def without_views(script):
    """The script with no launches on views and batch dims, which take most of its compiles."""
    return script.replace("\nSEED =", "\nVARIED_LAUNCHES = 0\nSEED =")


def first_launch(script):
    """Launches its kernel at its first sizes, in the current context, and checks nothing."""
    module = execute(script)
    module["kernel"](**draw_arguments(script, module["SIZES"][0], np.random.default_rng(0)))


def replay(path, compare):
    outcome = compare(Path(path).read_text())
    print(outcome.verdict, outcome.detail)
    raise SystemExit(outcome.verdict != "agreed")


def execute(script):
    """Plain control flow needs the kernel's source, which it finds in linecache."""
    filename = f"<fuzz {hashlib.sha256(script.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(script), None, script.splitlines(keepends=True), filename
    module = {"__name__": "fuzzed"}
    exec(compile(script, filename, "exec"), module)
    return module


def _launch(kernel, arguments, expected, number):
    """What is wrong with the compiled launch, if anything."""
    arrays = [name for name, x in arguments.items() if np.ndim(x)]
    guarded = {
        name: Guarded(arguments[name], at_end=(number + position) % 2 == 0)
        for position, name in enumerate(arrays)
    }
    kernel(**arguments | {name: x.array for name, x in guarded.items()})
    for name, found in guarded.items():
        if not found.is_intact():
            return f"stray write\nbeside `{name}`"
        if difference := _difference(name, found.array, expected[name]):
            return f"wrong values\n{difference}"
    return None


def _check_varied(script, sizes, arguments, module, number):
    """What is wrong on random views and batch dims, through the VM and the native path."""
    seed = module["SEED"]
    random = np.random.default_rng([seed, 1 << 20])
    batch = [(), (), (3,), (2, 3), (2, 1, 2)][random.integers(5)]
    script, given, expected = _batched(script, sizes, arguments, module["kernel"], batch, random)
    if expected is None:
        return None
    kernel, target = execute(script)["kernel"], module["TARGET"]
    contexts = {"the VM": [_context(target)]}
    if target is None:  # the third launch is a repeat, in which Python has no part
        contexts["the native path"] = [tk.gen.LaunchContext()] * 3
    if batch and not number:
        contexts["the debugger"] = [tk.gen.DebugLaunchContext()]
    first = {}
    for path, context in ((path, x) for path, each in contexts.items() for x in each):
        layouts = np.random.default_rng(seed)
        views = {
            name: GuardedView(x, layouts, at_end=layouts.random() < 0.5)
            for name, x in given.items()
            if np.ndim(x)
        }
        where = f"on {path}, with " + ", ".join(
            f"{name} {x.array.shape} by {x.array.strides}" for name, x in views.items()
        )
        twins = {}  # a host view would be copied on its way to a GPU
        if target in GPUS and path == "the VM":
            twins = {name: DeviceView(x.array, target) for name, x in views.items()}
            context = tk.gen.LaunchContext(device=target)
        try:
            with context, warnings.catch_warnings(action="ignore"):
                kernel(**given | {name: x.array for name, x in (views | twins).items()})
            for twin in twins.values():
                twin.copy_back()
        except Exception as error:
            if isinstance(error, tk.Error) and any(x in str(error) for x in REFUSALS):
                return None
            return f"{type(error).__name__}\n{where}\n{traceback.format_exc(limit=-6)}"
        for name, found in views.items():
            if not found.is_intact():
                return f"stray write\nbeside `{name}` {where}"
            if difference := _difference(name, found.array, expected[name]):
                return f"wrong values\n{difference} {where}"
            bits = found.array.tobytes()
            if path != "the debugger" and first.setdefault(name, bits) != bits:
                return f"other bits\nin `{name}` {where}"
    return None


def _batched(script, sizes, arguments, kernel, batch, random):
    """The script with batch dims, its arguments, and what the plain kernel makes of each item."""
    given, plain = dict(arguments), script
    for name, role in re.findall(r"(\w+): tkl\.(\w+)Buffer\[", script) if batch else ():
        own = batch
        if role == "Input":
            if name == "d" or random.random() < 0.2:
                continue
            own = [x if random.random() < 0.7 else 1 for x in batch][random.integers(2) :]
        script = re.sub(rf"\b({name}: tkl\.\w+Buffer\[)", r"\1..., ", script)
        if name in given:
            items = [draw_arguments(plain, sizes, random)[name] for _ in np.ndindex(*own)]
            given[name] = np.reshape(items, (*own, *arguments[name].shape))
    expected = _copies(given)
    for index in np.ndindex(*batch):
        item = dict(arguments)
        for name, array in expected.items():
            own = np.shape(array)[: np.ndim(array) - np.ndim(arguments[name])]
            at = [n % size for n, size in zip(index[len(index) - len(own) :], own, strict=True)]
            item[name] = array[(*at, ...)] if np.ndim(array) else array
        try:
            with tk.gen.DebugLaunchContext(), warnings.catch_warnings(action="ignore"):
                kernel(**item)
        except tk.Error:  # these values make it race
            return script, given, None
    return script, given, expected


def _check_on_numpy(script, sizes, arguments, found):
    """What is wrong with the values that compiled code and the debugger agree on, if anything."""
    expected = _copies(arguments)
    oracle.run(script, sizes, expected)
    for name, array in expected.items():
        if difference := _difference(name, found[name], array):
            return f"unlike NumPy\n{difference}"
    return None


def _difference(name, found, expected):
    if not len(wrong := np.argwhere(_differs(found, expected))):
        return None
    first, last = (tuple(wrong[n].tolist()) for n in (0, -1))
    return (
        f"{len(wrong)} of {found.size} in `{name}`, from {first} to {last}: "
        f"{found[first]} for {expected[first]}"
    )


def _copies(arguments):
    return {name: np.copy(x) if np.ndim(x) else x for name, x in arguments.items()}


def _context(target):
    if target in GPUS:
        return tk.gen.TestLaunchContext(device=target)
    try:
        return tk.gen.TestLaunchContext(target=target)
    except tk.Error:  # this CPU cannot run it
        return tk.gen.TestLaunchContext()


def _differs(a, b):
    """NaN equals NaN, and the two zeros are equal: a reordered sum may give either."""
    with np.errstate(invalid="ignore"):
        return np.asarray((a != b) & ((a == a) | (b == b)))


def draw_arguments(script, sizes, generator):
    (function,) = (x for x in ast.parse(script).body if isinstance(x, ast.FunctionDef))
    names = sizes | {"tkl": types.SimpleNamespace(**vars(tkl) | {"cdiv": lambda a, b: -(-a // b)})}
    arguments = {}
    for parameter in function.args.args:
        name, annotation = parameter.arg, parameter.annotation
        if isinstance(annotation, ast.Name):
            arguments[name] = sizes[annotation.id]
        elif isinstance(annotation, ast.Attribute):
            arguments[name] = int(_offsets(1, generator)[0])
        elif annotation.value.attr != "TemporaryBuffer":
            *shape, dtype = eval(ast.unparse(annotation.slice), names)
            is_offsets = name == "d"
            arguments[name] = (
                _offsets(8, generator) if is_offsets else _data(shape, dtype, generator)
            )
    return arguments


def _offsets(count, generator):
    small = generator.choice([0, 0, 1, 1, 2, 3, 4, 5, 9, 17, 60, -1, -2, -7], count)
    return np.where(generator.random(count) < 0.08, generator.choice(_HUGE, count), small)


def _data(shape, dtype, generator):
    if dtype is tkl.bool:
        return generator.random(shape) < 0.5
    array = generator.integers(0 if dtype.kind == "unsigned" else -8, 9, shape).astype(dtype.numpy)
    if array.size and generator.random() < 0.2:
        if dtype.is_float:
            special = np.array([np.nan, np.inf, -np.inf]).astype(dtype.numpy)
        else:
            special = np.array([np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max], dtype.numpy)
        array.reshape(-1)[generator.integers(0, array.size, 2)] = generator.choice(special, 2)
    return array
