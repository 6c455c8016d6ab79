"""Prints a kernel at one stage of the compiler."""

import numpy as np

import shark_tk as tk
from shark_tk.ir.printer import print_program
from shark_tk.ir.verifier import verify
from shark_tk.jit.runners.base import Runner
from tests.schedules import schedule_of, stages_of

TARGET = "cpu:x86-64-v3"  # so that the output is the same on every machine


class _Tracing(tk.gen.LaunchContext):
    def _mode(self):
        return self

    def _runner(self, spec):
        self.program, _ = spec.definition.source(spec.specialization)
        runner = Runner(spec)
        runner.run = lambda *_: False
        return runner


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def traced(kernel, *args):
    with _Tracing() as context:
        kernel(*args)
    return context.program


def show(program, *passes):
    """Prints the program, and again after the passes if there are any."""
    print(print_program(program))
    if passes:
        for run_pass in passes:
            run_pass(program)
            verify(program)
        print("after", print_program(program))


def show_plan(kernel, *args):
    print(stages_of(kernel, *args, target=TARGET)["plan.txt"])


def show_schedule(kernel, *args):
    print(schedule_of(kernel, *args, target=TARGET))


def show_dispatch(kernel, *args, target=TARGET):
    with tk.gen.TestLaunchContext(run=False, print_ir=True, target=target):
        kernel(*args)
