"""Kernels and Const arguments whose names release 0.1 computed. Never edit those that are here."""

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from tests.gen.stored import user_kernels as user

M, N, B, T = user.M, user.N, user.B, user.T
DIMS = (
    *(2 * N + 1, 3 - N, M * N / 2, N**2 % 5, (M + 1) // (2 * N), 2 * (N // 3) - M % N),
    *(tkl.cdiv(M * N, B), tkl.minimum(M, N), tkl.maximum(M - N, 0) + 1, M / N, N - N + 4),
)
# Names, and not `__all__`, which may grow.
FUNCTIONS = {
    tk: "asarray autotune benchmark devices load set_num_threads",
    tk.gen: "kernel register_operators thread",
    tkl: "abs all any arange argmax argmin atomic_add atomic_max atomic_min bitcast broadcast "
    "broadcast_in_dim cdiv ceil clip concatenate constant cos cumsum dot erf exp exp2 floor fma "
    "for_loop is_debug isnan load log log1p log2 max maximum mean min minimum num_programs prod "
    "program_id rand randn range reshape rsqrt scan sigmoid sin sqrt store sum tanh to_dtype "
    "transpose where",
    kernels: "add add_rmsnorm attention cross_entropy layernorm matmul softmax stencil sum swiglu "
    "transpose",
}
OBJECTS = {
    "functions": [getattr(x, name) for x, names in FUNCTIONS.items() for name in names.split()],
    "dims": DIMS,
    "dtypes": (tkl.bool, tkl.i4, tkl.index, tkl.u64, tkl.f8e4m3fn, tkl.bf16, tkl.f32, tkl.f64, T),
    "types": (tkl.InputBuffer, tkl.KernelBuffer[N // 2, T], tkl.Grid[N], tkl.Const, tkl.Tile),
    "kernels": (user.affine, user.bound, user.tuned),
    "operators": (tkl.Tile.__add__, tkl.Tile.__rsub__, tkl.Tile.__neg__),
    "others": (tkl, tkl.sym, tkl.s_, tk.DEBUG, N > 2, tk.Device("cpu"), tk.gen.LaunchContext()),
}


@tk.gen.kernel(*DIMS[3:6], constants={B: 4, M: 2})
def größe(
    self: tkl.InputBuffer[(*DIMS, tkl.f8e5m2)],
    x: tkl.KernelBuffer[T] | None,
    y: tkl.OutputBuffer[7, tkl.index],
    scratch: tkl.TemporaryBuffer[N],
    /,
    λ: T = 1.5,
    size: N = 3,
    *,
    seed: tkl.u64 = 0,
    options: tkl.Const = (),
):
    pass


KERNELS = {
    "größe": größe,
    "bound": größe.bind({N: 3, B: 2}, on="cuda:sm_90").bind({}),
    "tuned": tk.autotune({B: [1, 2], N: [3]})(größe).bind({M: 1}, on="cpu"),
    # A closure, and a function in it, are followed only so far.
    "closure": user.activation(tuple(OBJECTS["functions"]), size=DIMS),
    "nested": user.activation(((OBJECTS["kernels"], (tkl.load,)), OBJECTS["types"], tkl.mean)),
}
