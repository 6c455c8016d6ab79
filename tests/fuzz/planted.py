"""Faults to plant in a worker's compiler, which the harness must then report."""

from shark_tk.compiler import pipeline
from shark_tk.compiler.passes import hazards
from shark_tk.compiler.plan import indices


def ignore_hazards():
    hazards.overwritten_loads = lambda program: set()


def trust_every_index():
    indices.in_range = lambda index, size: indices.TRUE


def never_finish_planning():
    def spin(program):
        while True:
            pass

    pipeline.make_plan = spin
