"""Checks a random kernel's derived gradients against finite differences of the debugger.

The backward also runs in the debugger, which reports a race between two of its programs.
"""

import random
import re
import traceback
import warnings

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.errors import GradientError
from tests.devices import GPUS
from tests.fuzz import control, loops, scalars, smooth, tiles, writes
from tests.fuzz.comparing import REFUSALS, Outcome, draw_arguments, execute
from tests.fuzz.writer import Extent, Writer, static

_STEP = 2.0**-17
_TOLERANCE = 1e-6  # as a share of the terms' magnitudes
_TOO_MANY = "buffers; the limit is"
# Vulkan has no f64 atomics, which a gather by data needs.
_REFUSALS = *REFUSALS, "no tkl.atomic_add on f64"


def write_script(seed, target=None):
    chooser = random.Random(seed)
    rows, columns = Extent("N", 24, "symbolic"), Extent("K", 7, "symbolic")
    fixed = [static(chooser.choice([2, 3, 4, 5])), static(chooser.choice([7, 8, 9, 16, 17]))]
    grid = [
        "G",
        *(chooser.choice(["G", "2", "tkl.cdiv(G, 2)"]) for _ in range(chooser.randrange(2))),
    ]
    w = Writer(chooser, grid, chooser.choice([fixed, [*fixed, columns, rows]]), target)
    w.dtype = lambda: tkl.f64 if w.chance(0.9) else tkl.i32
    if (kind := chooser.random()) < 0.12:
        scalars.write_body(w, rows)
    elif kind < 0.24:
        loops.write_body(w, columns)
    else:
        _write_body(w)
    w.parameters += ["scale: tkl.f64"] * any("scale" in line for line in w.lines)
    sizes = {"G": w.pick([1, 2, 3, 3, 4, 11]), "K": w.between(1, 7), "N": w.between(5, 24)}
    is_slow = len(grid) > 1 or any(x.lstrip().startswith(("for ", "while ", "@")) for x in w.lines)
    sizes["G"] = min(sizes["G"], 3 if len(grid) == 1 else 2) if is_slow else sizes["G"]
    script = w.script("kernel", "gradients", SIZES=sizes, SEED=chooser.randrange(1 << 32))
    return re.sub(r"tkl\.b?f\d\w*", "tkl.f64", script).replace("KernelBuffer", "OutputBuffer")


def _write_body(w):
    for _ in range(2):
        shape = w.shape(w.pick([1, 2, 2, 2]))
        w.inputs.append(w.buffer("x", "InputBuffer", shape, tkl.f64, is_private=False))
    role = w.pick(["OutputBuffer", "OutputBuffer", "TemporaryBuffer"])
    w.states.append(w.buffer("y", role, w.shape(w.between(1, 2)), tkl.f64, is_private=True))
    weights = tiles.STEPS | writes.STEPS | control.STEPS | smooth.STEPS
    w.weights = {step: weight * w.pick([0.3, 1, 1, 4]) for step, weight in weights.items()}
    w.pick([tiles.load, smooth.block])(w)
    if w.chance(0.6):
        writes.store(w)
    control.observe_unused(w, control.steps(w, w.between(2, 6)) - 1)
    writes.observe(w, smooth.function(w))
    if role == "TemporaryBuffer":
        writes.observe(w, tiles.load(w, buffer=w.states[0]))


def compare(script):
    module = execute(script)
    kernel, generator = module["kernel"], np.random.default_rng(module["SEED"])
    drawn = draw_arguments(script, module["SIZES"], generator) | {"scale": 0.5}
    arguments = {name: drawn[name] for name in kernel.__signature__.parameters}
    floats = [name for name, x in arguments.items() if np.asarray(x).dtype.kind == "f"]
    arguments |= {name: _normal(arguments[name], generator) * 2 for name in floats}
    directions = {name: _normal(arguments[name], generator) for name in floats}
    try:
        slopes = {name: _slopes(kernel, arguments, name, x) for name, x in directions.items()}
    except tk.Error:
        return Outcome("invalid", traceback.format_exc(limit=-1))
    # An element counts only where its differences can be trusted, for every input.
    grads = [
        np.where(np.isfinite(each).all(0), _normal(each[0], generator), 0)
        for each in zip(*slopes.values(), strict=True)
    ]
    if not grads:  # it has no float input, or no float output
        return Outcome("agreed")
    terms = {
        name: np.concatenate(
            [(g * np.nan_to_num(x)).ravel() for g, x in zip(grads, each, strict=True)]
        )
        for name, each in slopes.items()
    }
    device = module["TARGET"] if module["TARGET"] in GPUS else None
    changed = sum(map(np.count_nonzero, terms.values()))
    compiled = [tk.gen.LaunchContext(device=device)] * bool(changed)
    for context in tk.gen.DebugLaunchContext(), *compiled:
        try:
            with context:
                found = tk.vjp(kernel, wrt=floats)(*arguments.values(), *grads)
        except Exception as error:
            if (isinstance(error, GradientError) and error.location) or _TOO_MANY in str(error):
                return Outcome("refused", str(error))
            if device and isinstance(error, tk.Error) and any(x in str(error) for x in _REFUSALS):
                return Outcome("refused", str(error))
            return Outcome("failed", f"{type(error).__name__}\n{traceback.format_exc(limit=-6)}")
        for name, gradient in zip(floats, found if len(floats) > 1 else [found], strict=True):
            got, wanted = np.sum(gradient * directions[name]), terms[name].sum()
            if not abs(got - wanted) <= _TOLERANCE * (1 + abs(terms[name]).sum()):
                where = type(context).__name__
                return Outcome("failed", f"wrong gradient\n{got} for {wanted}: `{name}`, {where}")
    return Outcome("agreed", launches=len(compiled), changed=changed)


def _normal(like, generator):
    return generator.standard_normal(np.shape(like)) if np.ndim(like) else generator.normal()


def _slopes(kernel, arguments, name, direction):
    """Each float output's derivative along a direction. It is NaN at a kink, a jump or a pole."""

    def outputs(step):
        with tk.gen.DebugLaunchContext(), warnings.catch_warnings(action="ignore"):
            found = kernel(**arguments | {name: arguments[name] + step * direction})
        return [x for x in (found if isinstance(found, tuple) else [found]) if x.dtype.kind == "f"]

    slopes = []
    for far_below, below, above, far_above in zip(
        *map(outputs, _STEP * np.array([-2, -1, 1, 2])), strict=True
    ):
        with np.errstate(all="ignore"):
            near, far = (above - below) / (2 * _STEP), (far_above - far_below) / (4 * _STEP)
            bend = ((far_above - above) - (below - far_below)) / _STEP
            scale = 1 + abs(near)
            is_smooth = (abs(near - far) < 1e-7 * scale) & (abs(bend) < 1e-3 * scale)
            slopes.append(np.where(is_smooth & (abs(above) < 1e4), near, np.nan))
    return slopes
