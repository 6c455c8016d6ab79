"""The stated limits. docs/limits.md explains each to users."""

TRACED_OPERATIONS = 50_000
UNROLLED_ITERATIONS = 500_000
SCRATCH_BYTES = 64 << 20
GPU_PRIVATE_BYTES = 8 << 10
DEBUG_TILE_ELEMENTS = 1 << 28
TILE_AXES = 32
GRID_AXES = 3
PROGRAMS = 1 << 62
COMPILE_SECONDS = 300

# IREE's limits on one dispatch. A 64-bit operand takes two words.
BUFFERS = 32
OPERAND_WORDS = 64
