"""Faults to plant in a worker, which the harness must then report."""

from shark_tk.compiler.analysis import dependence
from shark_tk.compiler.autodiff.footprints import Footprints
from shark_tk.compiler.codegen.common import simd
from shark_tk.compiler.loop_ir import indices
from shark_tk.compiler.passes import addressing
from shark_tk.ir import default_floats, dtypes, functions


def ignore_dependences():
    dependence.overwritten_loads = lambda program, is_eager: set()


def trust_every_index():
    indices.in_range = lambda index, size: indices.TRUE


def take_every_view_for_dense():
    right = addressing._strided
    addressing._strided = lambda buffer, kinds: right(
        buffer, [addressing.Stride.DENSE] * len(kinds)
    )


def fuse_every_product():
    simd.fence = lambda x: x


def forget_overwrites():
    Footprints.are_distinct = lambda self, accesses: True


def share_no_gradient():
    Footprints.sharing = lambda self, accesses: {}


# The debugger shares the faults below, so only the oracle can notice them.


def start_maxima_at_zero():
    right = functions.identity
    functions.identity = lambda name, dtype: right("sum" if name == "max" else name, dtype)


def promote_to_the_narrower():
    right = dtypes.promote

    def promote(a, b):
        return min(a, b, key=lambda dtype: dtype.bits) if a.kind == b.kind else right(a, b)

    dtypes.promote = promote


def keep_default_floats_in_f32():
    default_floats.f64_primitive = lambda op: None
