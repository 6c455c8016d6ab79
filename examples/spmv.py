"""A sparse matrix in CSR form times a vector. Each row is a slice whose bounds are loaded."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

M, N, NNZ = tkl.sym.M, tkl.sym.N, tkl.sym.NNZ


@tk.gen.kernel(M)
def spmv(
    row_starts: tkl.InputBuffer[M + 1, tkl.i64],
    columns: tkl.InputBuffer[NNZ, tkl.i64],
    values: tkl.InputBuffer[NNZ, tkl.f32],
    x: tkl.InputBuffer[N, tkl.f32],
    y: tkl.OutputBuffer[M, tkl.f32],
):
    i = tkl.program_id(0)
    start, stop = row_starts[i], row_starts[i + 1]
    y[i] = tkl.sum(values[start:stop] * x[columns[start:stop]])


def to_csr(matrix):
    rows, columns = np.nonzero(matrix)
    return np.searchsorted(rows, np.arange(len(matrix) + 1)), columns, matrix[rows, columns]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((101, 333), np.float32)
    density = np.linspace(0, 1, 101)[:, None] ** 3  # from an empty row to a full one
    matrix[rng.random(matrix.shape) >= density] = 0
    x = rng.standard_normal(333, np.float32)
    np.testing.assert_allclose(spmv(*to_csr(matrix), x), matrix @ x, atol=5e-5)
    print("spmv matches NumPy")
