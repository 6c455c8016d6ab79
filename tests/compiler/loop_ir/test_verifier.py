"""The verifier accepts a lowered program, and rejects each way of breaking it."""

import dataclasses

import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.analysis.materialization import MaterializationPolicy
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.lowering import lower_to_loops
from shark_tk.compiler.loop_ir.verifier import verify_loop_ir
from shark_tk.ir import dtypes
from tests.lit.stages import traced, zeros

N = tkl.sym.N
HALF = nodes.const(0.5, dtypes.f32)


@tk.gen.thread(N)
def everything(x: tkl.InputBuffer[N, N], y: tkl.OutputBuffer[N, N]):
    tile = tkl.load(x, (0, 0), (4, 4))
    total = 0.0
    for i in range(N):
        total += tkl.sum(x[i, :])
    while total > 1:
        total /= 2
    if total > 0:
        total = x[0, 0] * total
    tkl.store(y, (tkl.program_id(0), 0), tkl.dot(tile, tile) + total)


@pytest.fixture
def loop_ir():
    return lower_to_loops(traced(everything, zeros(5, 5), zeros(5, 5)), MaterializationPolicy())


def find(loop_ir, kind):
    return next(x for x in st.flattened(loop_ir.body) if isinstance(x, kind))


def store(loop_ir):
    return loop_ir.body[-1].steps[0]


def reduction(loop_ir):
    return next(x for x in find(loop_ir, st.ForLoop).body if x.reduced)


def retarget(loop_ir, **changes):
    store(loop_ir).target = dataclasses.replace(store(loop_ir).target, **changes)


def counter_after_its_loop(loop_ir):
    store(loop_ir).value = nodes.apply("cast", dtypes.f32, find(loop_ir, st.ForLoop).counter)


def result_from_the_other_arm(loop_ir):
    branch = find(loop_ir, st.Branch)
    branch.arms = branch.arms[::-1]


def axis_outside_its_nest(loop_ir):
    loop_ir.body[-1].axes = loop_ir.body[-1].axes[:1]


def reduces_a_missing_axis(loop_ir):
    reduction(loop_ir).axes = ()


def reduces_too_few_axes(loop_ir):
    reduction(loop_ir).reduced = ()


def wrong_monoid(loop_ir):
    reduction(loop_ir).steps[0].monoid = nodes.reduction_monoid("sum", dtypes.f64)


def operand_never_filled(loop_ir):
    operand = find(loop_ir, st.Contraction).left
    loop_ir.body = [x for x in loop_ir.body if operand not in st.effects_of(x).writes]


def result_never_computed(loop_ir):
    loop_ir.body.remove(find(loop_ir, st.Contraction))


def operands_that_differ(loop_ir):
    product = find(loop_ir, st.Contraction)
    product.right = dataclasses.replace(product.right, capacity=(3, 4))


def store_without_a_bounds_check(loop_ir):
    retarget(loop_ir, guards=store(loop_ir).target.guards[1:])


def load_without_a_bounds_check(loop_ir):
    store(loop_ir).value = nodes.read(nodes.Element(loop_ir.arrays["x"], (indices.ONE,) * 2, ()))


def store_to_an_input(loop_ir):
    retarget(loop_ir, memory=loop_ir.arrays["x"])


def unknown_array(loop_ir):
    del loop_ir.arrays["y"]


def wrong_rank(loop_ir):
    retarget(loop_ir, indices=(indices.ZERO,))


def float_index(loop_ir):
    retarget(loop_ir, indices=(HALF, HALF))


def float_guard(loop_ir):
    retarget(loop_ir, guards=(HALF,))


def float_in_an_index(loop_ir):
    retarget(loop_ir, indices=(indices.add(nodes.apply("neg", dtypes.f32, HALF), 1), indices.ZERO))


def wrong_padding(loop_ir):
    store(loop_ir).value = nodes.read(store(loop_ir).target, indices.ONE)


def wrong_stored_dtype(loop_ir):
    store(loop_ir).value = indices.ONE


def mixed_dtypes(loop_ir):
    store(loop_ir).value = nodes.apply("add", dtypes.f32, HALF, indices.ONE)


def missing_argument(loop_ir):
    store(loop_ir).value = nodes.apply("add", dtypes.f32, HALF)


def unknown_function(loop_ir):
    store(loop_ir).value = nodes.apply("gamma", dtypes.f32, HALF, HALF)


def float_bound(loop_ir):
    find(loop_ir, st.ForLoop).bounds = indices.ZERO, HALF, indices.ONE


def carried_dtype_changes(loop_ir):
    find(loop_ir, st.ForLoop).carried[0].yielded = indices.ONE


def while_without_a_condition(loop_ir):
    find(loop_ir, st.WhileLoop).carried.clear()


def while_on_a_float(loop_ir):
    find(loop_ir, st.WhileLoop).carried.reverse()


def branch_on_a_float(loop_ir):
    find(loop_ir, st.Branch).condition = HALF


def arms_that_disagree(loop_ir):
    branch = find(loop_ir, st.Branch)
    branch.results = [(var, first, indices.ONE) for var, first, _ in branch.results]


def unknown_statement(loop_ir):
    loop_ir.body.append(st.Statement(None))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (counter_after_its_loop, "the variable `i` is not defined here"),
        (result_from_the_other_arm, "the variable `v` is not defined here"),
        (axis_outside_its_nest, "an axis is used outside its loop"),
        (reduces_a_missing_axis, "reduces an axis that it lacks"),
        (reduces_too_few_axes, "a variable is written by every iteration"),
        (wrong_monoid, "the monoid `sum` does not fit"),
        (operand_never_filled, "a slot is read before it is written"),
        (result_never_computed, "a slot is read before it is written"),
        (operands_that_differ, "operands do not fit each other"),
        (store_without_a_bounds_check, "an access to `y` lacks a bounds check"),
        (load_without_a_bounds_check, "an access to `x` lacks a bounds check"),
        (store_to_an_input, "an input buffer is written"),
        (unknown_array, "not a parameter"),
        (wrong_rank, "wrong rank"),
        (float_index, "an index is not index"),
        (float_guard, "a guard is not bool"),
        (float_in_an_index, "a term of an index is not index"),
        (wrong_padding, "padding is not f32"),
        (wrong_stored_dtype, "index is written to a place of f32"),
        (mixed_dtypes, "`add` breaks its type rule"),
        (missing_argument, "`add` breaks its type rule"),
        (unknown_function, "`gamma` has no row"),
        (float_bound, "a loop's bound is not index"),
        (carried_dtype_changes, "a carried value is not f32"),
        (while_without_a_condition, "carries no condition"),
        (while_on_a_float, "a condition is not bool"),
        (branch_on_a_float, "a condition is not bool"),
        (arms_that_disagree, "a branch's result is not f32"),
        (unknown_statement, "not a known statement"),
    ],
)
def test_broken_loop_ir_is_rejected(loop_ir, damage, message):
    verify_loop_ir(loop_ir)
    damage(loop_ir)
    with pytest.raises(tk.CompileError, match=message):
        verify_loop_ir(loop_ir)
