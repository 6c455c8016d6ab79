"""Faults to plant in a worker's compiler, which the harness must then report."""

from shark_tk.compiler.passes import hazards
from shark_tk.compiler.plan import holding, indices


def ignore_hazards():
    hazards.overwritten_loads = lambda program: set()


def trust_every_index():
    indices.in_range = lambda index, size: indices.TRUE


def never_finish_planning():
    def spin(*_):
        while True:
            pass

    holding.choose_held = spin
