"""Reverse-mode differentiation, from tile IR to tile IR.

`reverse.differentiate` gives one program, which adds to each gradient with
`Accumulate`. That program can be batched, or differentiated again. `dispatches.plan_dispatches`
turns it into programs that can be compiled, and that add in a fixed order.

    terms.py         The values with operators that the rules in ir/ are written in
    activity.py      Which values need a cotangent, and which loops only accumulate
    stabilizers.py   The maxima that cancel out, and so need none
    tapes.py         Memory that a program keeps for its reverse sweep
    forward.py       Copies of the forward program
    cotangents.py    Where each value's cotangent is summed
    accesses.py      The rules of loads, stores, atomics and gathers from tiles
    scans.py         The rule of scans
    reverse.py       The sweep, and the rules of loops and branches
    slicing.py       Removes what no wanted buffer needs
    footprints.py    Which programs, iterations and lanes can touch the same elements
    accumulation.py  Turns each `Accumulate` into a store, an update or an atomic
    dispatches.py    Splits the work into dispatches, and their programs into chunks
"""
