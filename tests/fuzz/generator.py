"""Writes random kernels. A case is the text of a script that runs by itself."""

import random

from tests.fuzz import control, identities, loops, rounding, scalars, tiles, writes
from tests.fuzz.writer import Extent, Writer, static

_SMALL = [2, 3, 4, 5, 7, 8]
_LARGE = [9, 15, 16, 17, 24, 32, 33, 63, 64, 65, 80, 100, 128, 130, 200]
# Sizes that are transposed in registers, and products wide enough to be cut into panels.
_BLOCKS = [8, 16, 24, 32, 48, 64, 65, 72, 80, 96, 128, 136, 150]
_ROWS = [0, 1, 2, 7, 16, 31, 64, 65, 127, 128, 129, 150, 193, 256, 300]
# Round the capacity of the row cache, for elements of 8 and of 4 bytes.
_LONG_ROWS = [16_384, 16_385, 32_767, 32_768, 32_769, 33_000, 40_000]
# The steps that show a wrong rule of arithmetic. Half of the kernels end with one.
_NUMBER_STEPS = rounding.STEPS | identities.STEPS


def write_script(seed, target=None):
    chooser = random.Random(seed)
    is_long = chooser.random() < 0.12
    rows = Extent("N", max(_LONG_ROWS if is_long else _ROWS), "symbolic")
    columns = Extent("K", 4 if is_long else 20, "symbolic")
    fixed = [static(chooser.choice(_SMALL)), static(chooser.choice(_LARGE))]
    extents = chooser.choice([fixed, [*fixed, columns, rows], [fixed[0], columns, rows, rows]])
    if is_long:
        extents = [static(chooser.choice([2, 3])), columns, rows, rows]
    is_matrices = not is_long and chooser.random() < 0.3
    if is_matrices:
        extents = [static(chooser.choice(sizes)) for sizes in (_BLOCKS[:5], _BLOCKS)]
    axes = ["G", "G", "2", "1", "tkl.cdiv(G, 2)"]
    grid = ["G", *(chooser.choice(axes) for _ in range(chooser.choice([0, 0, 0, 1, 2])))]
    chooser.shuffle(grid)
    w = Writer(chooser, grid, extents, target)
    kind = chooser.random() + is_long
    is_scalar = kind < 0.2
    if is_scalar:
        scalars.write_body(w, rows)
    elif kind < 0.35:
        loops.write_body(w, columns)
    else:
        _write_body(w, [*extents, columns, rows], is_matrices)
    sizes = [
        {
            "G": chooser.choice([1, 2] if is_long or len(grid) > 1 else [2, 3, 4]),
            "K": chooser.randint(2 if launch == 0 else 0, columns.most),
            "N": chooser.choice(_ROWS[7:] if launch == 0 else _ROWS),
        }
        for launch in range(3)
    ]
    for launch in sizes[:2] * is_long:
        launch["N"] = chooser.choice(_LONG_ROWS)
    has_loops = any(line.lstrip().startswith(("for ", "while ")) for line in w.lines)
    if is_scalar and set(grid) <= {"G", "1"} and grid.count("G") == 1:
        sizes[0]["G"] = chooser.choice([17, 33, 70] if has_loops else [17, 64, 70, 130, 130, 1030])
    in_lanes, seed = chooser.random() < (0.8 if kind < 0.35 else 0.4), chooser.randrange(1 << 32)
    return w.script("thread", "comparing", SIZES=sizes, SEED=seed, ALWAYS_IN_LANES=in_lanes)


def _write_body(w, dims, is_matrices):
    def buffer_shape():
        shape = w.shape(2 if is_matrices else w.pick([1, 2, 2, 2]))
        other = w.pick(dims)  # static tiles then meet run-time edges
        return (
            (*shape[:-1], other) if other.most <= 300 >= shape[0].most and w.chance(0.3) else shape
        )

    for _ in range(2):
        w.inputs.append(w.buffer("x", "InputBuffer", buffer_shape(), w.dtype(), is_private=False))
    role = w.pick(["KernelBuffer"] * 6 + ["OutputBuffer", "TemporaryBuffer"])
    w.states.append(w.buffer("y", role, buffer_shape(), w.dtype(), is_private=True))
    # Each kernel leans on a few kinds of step, so that they meet each other often.
    weights = tiles.STEPS | writes.STEPS | control.STEPS | _NUMBER_STEPS
    w.weights = {step: weight * w.pick([0.3, 1, 1, 4]) for step, weight in weights.items()}
    if is_matrices:
        w.weights |= {tiles.dot: 20, tiles.rearrange: 20, control.for_loop: 6}
    tiles.load(w)
    control.observe_unused(w, control.steps(w, w.pick([2, 2, 3, 3, 4, 5])) - 1)
    if w.chance(0.5):
        w.random.choices(list(_NUMBER_STEPS), list(_NUMBER_STEPS.values()))[0](w)
    if role == "TemporaryBuffer" or not any("out" in line for line in w.lines):
        writes.observe(w, tiles.load(w, buffer=w.states[0]))
