"""Kernels as PyTorch operators. Internal, and imported only once an operator is needed."""

from shark_tk.interop.torch_private import require_operators

require_operators()
