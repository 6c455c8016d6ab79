"""A library of kernels, written in the public language.

Each takes NumPy arrays or PyTorch tensors of f16, bf16, f32 or f64, computes in f32 or f64, and
returns an array of the first argument's library. Mixed dtypes follow PyTorch's rules. With `out=`
it writes there instead of allocating. On tensors each has a gradient, and works under
`torch.compile`.
"""

from shark_tk.kernels import retired  # noqa: F401
from shark_tk.kernels.attention import attention
from shark_tk.kernels.elementwise import add, swiglu
from shark_tk.kernels.int4 import Int4Matrix, pack_int4
from shark_tk.kernels.matmul import matmul
from shark_tk.kernels.norms import add_rmsnorm, layernorm, rmsnorm
from shark_tk.kernels.rope import rope
from shark_tk.kernels.softmax import cross_entropy, softmax
from shark_tk.kernels.stencil import stencil
from shark_tk.kernels.sum import sum
from shark_tk.kernels.transpose import transpose

__all__ = [
    "Int4Matrix",
    "add",
    "add_rmsnorm",
    "attention",
    "cross_entropy",
    "layernorm",
    "matmul",
    "pack_int4",
    "rmsnorm",
    "rope",
    "softmax",
    "stencil",
    "sum",
    "swiglu",
    "transpose",
]
