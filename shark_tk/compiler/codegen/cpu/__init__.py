"""The CPU back end, which turns the loop IR into loops over vectors. pipeline.py lists its steps.

Scheduling makes every decision that affects speed, and uses no MLIR:

    schedule.py           the decisions as data, and their text form
    layout.py             where tiles lie in scratch, and whether products run transposed
    bounds_inference.py   how much of each tile is ever stored
    schedule_loops.py     the loops of the grid and of each nest, with the help of
                          vectorization.py and prefetch.py
    schedule_products.py  the form of each matrix product, and what it packs
    narrow_products.py    narrow operands, packed for dot-product instructions
    operand_reuse.py      the packed operands that a thread keeps for later programs
    streaming.py          the outputs that bypass the caches
    loop_versioning.py    the bounds checks that one test before a loop replaces

Emission only follows the schedule: emit_program.py, emit_loops.py and emit_products.py, on top of
emit_accesses.py and memory.py. Special cases are in emit_private_copies.py, emit_operand_caches.py,
strided_accesses.py, dot_instructions.py and nibbles.py.
"""
