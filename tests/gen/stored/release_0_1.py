"""The source of the PyTorch files beside it, which release 0.1 wrote on Python 3.11.

They stand for those that users hold. Never write them again: add others beside them.
by_value_python_3_13.pt is its by_value.pt from Python 3.13.
It ran at the top of the repository, through `runpy.run_path`, which keeps file names relative.
"""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from tests.gen.stored import user_kernels as user

FOLDER = "tests/gen/stored"
N, B, T = tkl.sym.N, tkl.sym.B, tkl.DTypeVar("T")
HEADS = 8, 48, 100, 130
# The rows and columns of a product in each class of blocks.
PRODUCTS = (1, 6), (1, 2048), (5, 6), (520, 512)


def inputs():
    """A square matrix and a vector, from which the programs cut all their operands."""
    x = torch.arange(520 * 520, dtype=torch.float32).reshape(520, 520)
    return (x % 23 - 11) / 8, (torch.arange(2048.0) % 7 - 3) / 4


def library_calls(lib, x, v, written=lambda call: call(None)):
    """Each form of each function. `written` chooses the `out` that a call gets."""
    a, b, w, bias = x[:5, :6], x[5:10, :6], v[:6], v[6:12]
    calls = [
        lambda out: lib.add(a, b, out=out),
        lambda out: lib.swiglu(a, b, out=out),
        lambda out: lib.softmax(a, out=out),
        lambda out: lib.layernorm(a, w, bias, 1e-3, out=out),
        lambda out: lib.layernorm(a, out=out),
        lambda out: lib.add_rmsnorm(a, b, w, out=out),
        lambda out: lib.cross_entropy(a, torch.arange(5), out=out),
        lambda out: lib.stencil(a, -3.0, 0.5, out=out),
        lambda out: lib.transpose(a, out=out),
        lambda out: lib.sum(a, out=out),
        lambda out: lib.sum(a.double(), out=out),
        lambda out: lib.matmul(a, x[:6, :6], bias, scales=w, gelu=True, out=out),
        lambda out: lib.matmul(x[:3, :512], x[:520, :512].T, out=out),
    ]
    for rows, columns in PRODUCTS:
        left, right = x[:rows, :4], v[:columns] * x[:4, :1]
        calls.append(lambda out, a=left, b=right: lib.matmul(a, b, out=out))
        calls.append(lambda out, a=left, b=right: lib.matmul(a, b.T, transpose_b=True, out=out))
    for size in HEADS:
        qkv = x[:3, :size], x[3:8, :size], x[8:13, :size]
        calls.append(lambda out, qkv=qkv: lib.attention(*qkv, causal=qkv[0].shape[1] > 50, out=out))
    results = [written(call) for call in calls]
    return [y for result in results for y in (result if isinstance(result, tuple) else [result])]


def into_out(call):
    like = call(None)
    return call(tuple(map(torch.ones_like, like)) if isinstance(like, tuple) else like + 1)


def library_gradients(lib, x, v):
    given = x.detach().requires_grad_(), v.detach().requires_grad_()
    results = library_calls(lib, *given)
    return torch.autograd.grad(sum(y.sin().sum() / y.numel() for y in results), given)


def user_calls(x, v):
    total = torch.ones(2)
    user.accumulate(v[:8], total, 3)
    return (
        user.affine(x[:3, :4], v[:4], factor=0.5),
        user.block_sums(v[:8]),
        user.bound(v[:8]),
        user.tuned(v[:8]),
        total,
        user.root_of_sigmoid(v[:8]),
        user.root_of_exp(v[:8]),
        user.applied(v[:8], tkl.sigmoid, tkl.f64, user.Sign.MINUS),
    )


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, v):
        return self.function(x, v)


def save_program(name, function):
    program = torch.export.export(Program(function), inputs())
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the author's folders
    torch.export.save(program, f"{FOLDER}/{name}.pt2")


def save_model(name, **held):
    model = torch.nn.Linear(2, 2)
    vars(model).update(held)
    torch.save(model, f"{FOLDER}/{name}.pt")


LIMIT = 3
halve = lambda n: n // 2 if n % 2 == 0 else 3 * n + 1  # noqa: E731


class Rule:
    @staticmethod
    def steps(n):
        count = 0
        while n != 1:
            n, count = halve(n), count + 1
        return count


@tk.gen.kernel(N)
def hail(x: tkl.InputBuffer[N, tkl.i64], y: tkl.OutputBuffer[N, tkl.i64]):
    i = tkl.program_id(0)
    if x[i] > LIMIT:
        y[i] = Rule.steps(x[i])


def make_shift(offsets, function):
    @tk.gen.kernel(tkl.cdiv(N, B), constants={B: 4}, requires=[N % 2 == 0])
    def shift(
        x: tkl.InputBuffer[N, T],
        y: tkl.OutputBuffer[N, T],
        bias: tkl.InputBuffer[N, T] | None = None,
        *,
        k: tkl.f32 = 1,
        dtype: tkl.Const = tkl.f32,
    ):
        here = tkl.s_[tkl.program_id(0) * B : tkl.program_id(0) * B + B]
        total = k * function(tkl.to_dtype(x[here], dtype)) + sum([n for n in offsets if n]) + B
        y[here] = total if bias is None else total + bias[here]

    shift.register_backward(lambda inputs, outputs, grads: (kernels.add(*grads, *grads), None))
    return shift


if __name__ == "__main__":
    save_program("library", lambda x, v: library_calls(kernels, x, v))
    save_program("library_out", lambda x, v: library_calls(kernels, x, v, into_out))
    gradients = make_fx(lambda x, v: library_gradients(kernels, x, v), tracing_mode="fake")
    save_program("library_gradients", gradients(*inputs()))
    save_program("user", user_calls)
    save_model(
        "by_name",
        named=user.affine,
        bound=user.bound,
        bound_with_backward=user.affine.bind({N: 4}),
        tuned=user.tuned,
        tuned_here=tk.autotune({B: [2, 2]}, key=[N // 2], budget=5)(user.block_sums),
        library={name: getattr(kernels, name) for name in kernels.__all__},
        language={name: getattr(tkl, name) for name in tkl.__all__},
        dims=(2 * N + 1, N // 2, N % 3, tkl.cdiv(N, B), tkl.minimum(N, B), tkl.maximum(N, B)),
        types=(tkl.InputBuffer[N, T], tkl.OutputBuffer[N / 2, tkl.bf16] | None, tkl.Grid[N, 3]),
        relation=N % 2 == 0,
        device=tk.Device("cpu"),
        array=tk.asarray([1.0, 2.0]),
    )
    save_model("loaded", loaded=tk.load(f"{FOLDER}/version1.vmfb"))
    shift = make_shift((0, 4, 6), tkl.abs)
    save_model(
        "by_value",
        hail=hail,
        shift=shift,
        bound=shift.bind({B: 2}, on="cpu").bind({B: 64}, on="gpu"),
        tuned=tk.autotune({B: [2, 4]}, key=[N], budget=30)(shift),
    )
