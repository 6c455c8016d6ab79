"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels import int4_products, promotion
from shark_tk.kernels.elementwise import gelu_backward, gelu_of
from shark_tk.kernels.int4 import Int4Matrix
from shark_tk.kernels.operation import (
    MISS,
    TENSOR_CORES,
    DTypeError,
    Operation,
    Shape,
    ShapeError,
    as_matrix,
    checked_outputs,
    is_contiguous,
    is_statically_true,
    needs_gradient,
    repeat,
    shape_of,
    upcast,
)
from shark_tk.kernels.sum import column_sums
from shark_tk.targets import cpu

T, U, V, W = map(tkl.DTypeVar, "TUVW")
M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K
BM, BN, BK = tkl.sym.BM, tkl.sym.BN, tkl.sym.BK
# A CPU and tensor cores take this many narrow elements in a word, so those blocks are deeper.
PACKING = tkl.sym.PACKING
# A core reads memory a fifth faster in several distant streams, so a row's product has this many.
# A strong prefetcher does better with half as many, unless the elements are bytes.
STREAMS, BYTE_STREAMS = tkl.sym.STREAMS, tkl.sym.BYTE_STREAMS
_CPU = {PACKING: 4, BYTE_STREAMS: 4, STREAMS: 2 if cpu.host().has_strong_prefetcher else 4}
_GPU = {PACKING: 1, BYTE_STREAMS: 1, STREAMS: 1}
_BYTES = "int8", "uint8"
_FEW_INT4_ROWS = 4

# (BM, BN, BK) on a CPU and on a GPU. A product with one row is bound by reading `b`, so a CPU reads
# long pieces of its rows. Large blocks reuse more, but there must be enough for every thread.
_BLOCKS = {
    "row by rows": ((1, 32, 8), (1, 8, 8)),
    "short row": ((1, 256, 8), (1, 64, 64)),
    "long row": ((1, 512, 8), (1, 256, 16)),
    "small": ((64, 128, 128), (64, 64, 32)),
    "medium": ((128, 128, 256), (64, 64, 32)),
    "large": ((256, 256, 256), (128, 128, 16)),
}


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    scales: Any = None,
    transpose_b: bool = False,
    gelu: bool = False,
    quantize_a: bool = False,
    out: Any = None,
) -> Any:
    """`a @ b * scales + bias`, then GELU if asked for.

    Args:
        a: An array of shape (..., M, K).
        b: A matrix (K, N), or one with `a`'s leading dims as well. It may have a dtype of its own,
            such as int8 weights, whose columns `scales` then restore, or come from `pack_int4`.
        bias, scales: Each (N,) or None.
        transpose_b: Whether the last two dims of `b` are (N, K).
        gelu: Whether to apply the exact GELU last.
        quantize_a: With a packed `b`, whether a few rows of `a` may first be rounded to 16-bit
            integers, with a scale for each 32. That is faster on a CPU.
        out: An array to write the result to, in place of a new one.

    Returns:
        An array of shape (..., M, N). It has the dtype of `a` if `bias` has that too and `scales`
        is f32. Otherwise it has autocast's, or else the one to which all four promote. Two arrays
        of 8-bit integers are multiplied exactly, and give int32, or a float if anything is fused.

    Example:
        >>> a, b = np.float32([[1, 2]]), np.int8([[3], [4]])
        >>> kernels.matmul(a, b, scales=np.float32([0.5]))
        array([[5.5]], dtype=float32)
    """
    gelu = bool(gelu)
    if isinstance(b, Int4Matrix):
        if scales is not None or transpose_b:
            raise ShapeError("`b` is packed, so it has its own scales and cannot be transposed")
        return _int4_product(a, b, bias, gelu, quantize_a, out)
    if quantize_a:
        raise DTypeError("`quantize_a` needs a `b` from `pack_int4`")
    is_mixed = promotion.dtypes_differ(a, bias) or (
        scales is not None and promotion.dtype_name(scales) not in ("", "float32")
    )
    for kernel in () if is_mixed else _REPEATED["b" if transpose_b else None]:
        if (result := kernel.repeat((a, b, bias, scales, gelu), out)) is not MISS:
            return result
    left, right = shape_of("a", a, 1), shape_of("b", b, 2)
    if len(right) > 2 and left[:-2] != right[:-2]:
        raise ShapeError(f"`a` is {left} and `b` is {right}, but their leading dims must match")
    variant, is_exact = None, all(promotion.dtype_name(x) in _BYTES for x in (a, b))
    if is_exact:
        is_fused = gelu or bias is not None or scales is not None
        is_f64 = promotion.promoted(a, bias, scales) == "float64"
        variant = "float64" if is_f64 else "float32" if is_fused else "int32"
    elif is_mixed:
        dtype = promotion.promoted(a, b, bias, scales)
        if dtype != "float64" and (cast := promotion.autocast(a, b, bias, out=out)):
            a, b, bias = cast
        elif dtype in promotion.WIDE_FLOATS:
            variant = promotion.variant_for(a, dtype)

    def launch(a: Any, out: Any, shape: Shape) -> Any:
        transposed, batch = "b" if transpose_b else None, math.prod(shape[:-2])
        kernel = _choose_kernel(transposed, variant, batch, *shape[-2:], has_row_forms=not is_exact)
        return kernel(a, b, bias, scales, gelu, out=out, shape=shape)

    return _on_matrices(launch, a, right[-2 if transpose_b else -1], len(right) == 2, out)


def _on_matrices(
    launch: Callable[[Any, Any, Shape], Any], a: Any, columns: int, has_one_b: bool, out: Any
) -> Any:
    """Calls `launch(a, out, shape)`, with a vector as a row, and stacked matrices if it can."""
    left = tuple(a.shape)
    shape = (*left[:-1], columns)
    written = None if out is None else checked_outputs(out, shape)[0]
    # With one `b` for all, the rows of `a` make one taller matrix, which reuses `b` far better.
    is_stacked = (
        has_one_b and len(left) > 2 and all(is_contiguous(x) for x in (a, written) if x is not None)
    )
    if is_stacked or len(left) == 1:
        left = math.prod(left[:-1]), left[-1]
        a, written = a.reshape(left), None if written is None else written.reshape(left[0], columns)
    result = launch(a, written, (*left[:-1], columns))
    if out is not None:
        return out
    return result if len(left) == len(shape) else result.reshape(shape)


def _int4_product(a: Any, b: Int4Matrix, bias: Any, gelu: bool, quantize_a: bool, out: Any) -> Any:
    words, scales, (depth, columns), group_size = b
    rest = words, scales, bias, depth, columns, group_size, gelu
    if not quantize_a:
        result = int4_products.by_rows.repeat((a, *rest), out)
    elif (result := repeat(int4_products.quantize, a)) is not MISS:
        result = int4_products.by_quantized_rows.repeat((a, result, *rest), out)
    if result is not MISS:
        return result
    if (left := shape_of("a", a, 1))[-1] != depth:
        raise ShapeError(f"`a` is {left} and `b` is {b.shape}, but their inner dims must match")

    def launch(a: Any, out: Any, shape: Shape) -> Any:
        if not is_statically_true(shape[-2] <= _FEW_INT4_ROWS):
            return int4_products.by_blocks(a, *rest, out=out, shape=shape)
        is_few = is_statically_true(math.prod(shape[:-1]) <= _FEW_INT4_ROWS)
        if not (quantize_a and is_few) or promotion.dtype_name(a) == "float64":
            return int4_products.by_rows(a, *rest, out=out, shape=shape)
        quantized = int4_products.quantize(a.detach() if hasattr(a, "detach") else a)
        return int4_products.by_quantized_rows(a, quantized, *rest, out=out, shape=shape)

    return _on_matrices(launch, a, columns, True, out)


@int4_products.by_rows.backward()
@int4_products.by_blocks.backward()
def _int4_gradients(inputs: Any, outputs: Any, grads: Any) -> Any:
    a, words, scales, bias, depth, columns, group_size, gelu = inputs
    if needs_gradient(scales):
        raise DTypeError("the scales of a packed matrix have no gradient. Detach them.")
    b = Int4Matrix(words, scales, (depth, columns), group_size).unpack()
    da, _, dbias, _, _ = _gradients(None, a, b, bias, None, gelu, *grads)
    return da, None, None, dbias


@int4_products.by_quantized_rows.backward()
def _straight_through_gradients(inputs: Any, outputs: Any, grads: Any) -> Any:
    da, *others = _int4_gradients((inputs[0], *inputs[2:]), outputs, grads)
    return da, None, *others


def _choose_kernel(
    transposed: str | None,
    variant: str | None,
    batch: int,
    rows: int,
    columns: int,
    *,
    has_row_forms: bool = True,
) -> Operation:
    elements = batch * rows * columns
    is_row = has_row_forms and is_statically_true(rows == 1)
    if transposed == "b" and is_row:
        size = "row by rows"
    elif transposed is None and is_row:
        size = "short row" if is_statically_true(columns < 2048) else "long row"
    elif (
        is_statically_true(rows <= 128)
        or is_statically_true(columns <= 128)
        or is_statically_true(elements < 512**2)
    ):
        is_small = is_statically_true(rows <= 64) or is_statically_true(elements < 256**2)
        size = "small" if is_small else "medium"
    else:
        size = "large"
    return _KERNELS[transposed][variant][size]


def _kernels(transposed: str | None, variant: str | None, *sizes: str) -> dict[str, Operation]:
    """`transposed` names the operand that is stored with its last two dims swapped."""
    swaps_a, swaps_b = transposed == "a", transposed == "b"
    result, _ = promotion.variant_dtypes(variant)

    def matmul(
        a: tkl.InputBuffer[..., K, M, T] if swaps_a else tkl.InputBuffer[..., M, K, T],
        b: tkl.InputBuffer[..., N, K, W] if swaps_b else tkl.InputBuffer[..., K, N, W],
        bias: tkl.InputBuffer[N, U] | None,
        scales: tkl.InputBuffer[N, V] | None,
        gelu: tkl.Const,
        out: tkl.OutputBuffer[..., M, N, result],
    ) -> None:
        m, n = tkl.program_id(0) * BM, tkl.program_id(1) * BN
        rows, columns = tkl.s_[m : m + BM], tkl.s_[n : n + BN]
        is_exact = all(x.dtype in (tkl.i8, tkl.u8) for x in (a, b))

        def store(total: Any, n: Any, width: Any) -> None:
            if scales is not None:
                total = total * scales[n : n + width]
            if bias is not None:
                total = total + bias[n : n + width]
            tkl.store(out, (m, n), gelu_of(total) if gelu else total)

        if swaps_b and BM == 1 and not is_exact:
            streams = BYTE_STREAMS if b.dtype.itemsize == 1 else STREAMS
            row, width = upcast(a[m, :], b, out), BN // streams
            firsts = [(tkl.program_id(1) + j * tkl.cdiv(N, BN)) * width for j in range(streams)]
            sums = [tkl.sum(row * b[x : x + width, :], axis=1) for x in firsts]
            for first, part in zip(firsts, sums, strict=True):
                store(part[None, :], first, width)
            return
        total: Any = 0 if is_exact else 0.0
        narrow = (tkl.bf16, tkl.f16) if int(TENSOR_CORES) else (tkl.bf16,)
        packing = 4 if is_exact else 2 if a.dtype is b.dtype and a.dtype in narrow else 1
        depth = BK * min(packing, int(PACKING))
        for k in range(0, K, depth):
            inner = tkl.s_[k : k + depth]
            right = b[columns, inner].T if swaps_b else b[inner, columns]
            left = a[inner, rows].T if swaps_a else a[rows, inner]
            left = tkl.to_dtype(left, tkl.i32) if is_exact else upcast(left, b, out)
            total = tkl.dot(left, tkl.to_dtype(right, left.dtype), total)
        store(
            tkl.to_dtype(total, out.dtype)
            if is_exact and variant in promotion.WIDE_FLOATS
            else total,
            n,
            BN,
        )

    kernel = Operation(matmul, (tkl.cdiv(M, BM), tkl.cdiv(N, BN)))
    kernel.backward()(lambda inputs, outputs, grads: _gradients(transposed, *inputs, *grads))
    stem = "matmul" if transposed is None else f"matmul_transposed_{transposed}"
    kernels = {}
    for size in ("small", "medium", "large", *sizes):
        on_cpu, on_gpu = (dict(zip((BM, BN, BK), x, strict=True)) for x in _BLOCKS[size])
        name = promotion.operator_name(f"{stem}_{size.replace(' ', '_')}", variant)
        kernels[size] = kernel.sized(on_cpu | _CPU, on_gpu | _GPU, {PACKING: 4}).named(name)
    return kernels


def _product(
    dtype: str, transposed: str | None, a: Any, b: Any, bias: Any = None, scales: Any = None
) -> Any:
    """Its result has `dtype`, or f32 in place of a narrow float that is not that of `a`."""
    columns = b.shape[-2 if transposed == "b" else -1]
    variant = (
        None
        if dtype == promotion.dtype_name(a)
        else dtype
        if dtype in promotion.WIDE_FLOATS
        else "float32"
    )

    def launch(a: Any, *_: Any) -> Any:
        rows = a.shape[-1 if transposed == "a" else -2]
        kernel = _choose_kernel(transposed, variant, math.prod(a.shape[:-2]), rows, columns)
        return kernel.allocating(a, b, bias, scales, False)

    # It stacks as `matmul` does, which repeats any launch that has been made here.
    return launch(a) if transposed == "a" else _on_matrices(launch, a, columns, b.ndim == 2, None)


def _gradients(
    transposed: str | None, a: Any, b: Any, bias: Any, scales: Any, gelu: bool, grad: Any
) -> tuple[Any, ...]:
    """The gradients of a product are products. Values that the forward fused away are recomputed.

    Intermediates are f32 or f64, as in the forward, since f16 could overflow. Autograd rounds each
    gradient to its input's dtype. Only `reshape` is used, since the `vmap` of a vectorised Jacobian
    has no rule for `flatten` or `view_as`.
    """
    da = db = dbias = dscales = None
    grad = grad.contiguous()
    wide_dtype = "float64" if promotion.dtype_name(grad) == "float64" else "float32"
    if gelu:
        grad = gelu_backward(_product(wide_dtype, transposed, a, b, bias, scales), grad)
    if needs_gradient(bias):
        dbias = column_sums(as_matrix(grad))
    if needs_gradient(scales):
        unscaled = _product(wide_dtype, transposed, a, b)
        dscales = column_sums(as_matrix(grad), as_matrix(unscaled))
    if scales is not None:
        grad = grad * (scales.double() if wide_dtype == "float64" else scales.float())
    if needs_gradient(a):
        pair = (b, grad) if transposed == "a" else (grad, b)
        da = _product(promotion.dtype_name(a), None if transposed == "b" else "b", *pair)
    if needs_gradient(b):
        if b.ndim == 2 and transposed != "a":  # one product then sums over the batch too
            a, grad = as_matrix(a), as_matrix(grad)
        pair = (grad, a) if transposed == "b" else (a, grad)
        db = _product(promotion.dtype_name(b), None if transposed == "a" else "a", *pair)
    return da, db, dbias, dscales, None


_KERNELS = {
    transposed: {
        variant: _kernels(transposed, variant, *sizes) for variant in (None, *promotion.WIDE_FLOATS)
    }
    for transposed, sizes in [(None, ["short row", "long row"]), ("a", []), ("b", ["row by rows"])]
}
_KERNELS[None]["int32"], _KERNELS["b"]["int32"] = (_kernels(x, "int32") for x in (None, "b"))
# `matmul` tries to repeat these first. After a large product its checks would run with cold caches.
_REPEATED = {
    transposed: [
        *(_KERNELS[transposed][None][x] for x in sizes),
        *_KERNELS[transposed]["int32"].values(),
    ]
    for transposed, sizes in [
        (None, ["small", "medium", "short row", "long row", "large"]),
        ("b", ["row by rows", "small", "medium", "large"]),
    ]
}
