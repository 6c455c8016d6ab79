"""The dumped stages of a launch, for tests that claim that the compiler takes some path."""

import contextlib
from unittest import mock

import shark_tk as tk
from shark_tk.compiler import dump
from shark_tk.compiler.analysis import lane_costs
from shark_tk.compiler.passes import coarsening, loop_vectorization
from shark_tk.compiler.pipeline import Compilation
from shark_tk.jit.builds import Build


def stages_of(kernel, *args, target="cpu", **kwargs):
    """A launch's `simplified.tile`, `plan.txt` and `schedule.txt`, by those names.

    Nothing runs, and no MLIR is emitted. A kernel dumps only when it is first compiled, which may
    have been in another test, so this lowers the launch's program afresh.
    """
    with (
        mock.patch.object(Build, "dispatch_ir", autospec=True, return_value="") as dispatch_ir,
        tk.gen.TestLaunchContext(target=target, run=False),
    ):
        kernel(*args, **kwargs)
    launched = dispatch_ir.call_args.args[0].compilation
    with dump.capturing() as captured:
        Compilation(launched.program, {}, launched.target).lower()
    (stages,) = captured.values()
    return stages


def schedule_of(kernel, *args, **kwargs):
    """The `schedule.txt` of a launch. It takes the arguments of `stages_of`."""
    return stages_of(kernel, *args, **kwargs)["schedule.txt"]


@contextlib.contextmanager
def vectorizing_always():
    """Makes lanes seem free, so that loops and programs run in them wherever that is allowed."""
    with (
        mock.patch.object(lane_costs.LaneCosts, "in_lanes", return_value=0),
        mock.patch.object(lane_costs, "loop_setup", return_value=0),
        mock.patch.object(coarsening, "_FEWEST_PROGRAMS", 0),
        mock.patch.object(loop_vectorization, "_STRIP", 8),
    ):
        yield
