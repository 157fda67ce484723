"""NumPy twins of the NPU's memory layouts, for the tests of the host kernels."""

import numpy as np

from pumice.host.types import ATOM, Piece, Precision

LAYOUTS = ("rows", "cube", "panel")
COPY, SCALE, QUANTIZE = range(3)
POISON = 0x7E


def random_matrix(shape, precision, seed=0):
    """Normal floats, or integers over the type's whole range."""
    rng = np.random.default_rng(seed)
    if precision.is_float:
        return rng.standard_normal(shape).astype(precision.dtype)
    limit = 2 ** (precision.bits - 1)
    return rng.integers(-limit, limit, shape).astype(precision.dtype)


def device_bytes(x):
    """The last axis as the NPU stores it: two int4 to a byte, the even one low."""
    data = np.ascontiguousarray(x).view(np.uint8)
    if x.dtype == Precision.INT4.dtype:
        return (data[..., 0::2] & 15) | (data[..., 1::2] << 4)
    return data


def packed(b, precision):
    """The bytes of B[K, N] as weights."""
    run, group = 16 if precision == Precision.TF32 else 32, precision.group
    blocks = b.reshape(b.shape[0] // run, run, b.shape[1] // group, group)
    return device_bytes(blocks.transpose(2, 0, 3, 1)).ravel()


class Atoms:
    """A poisoned buffer for columns [first, first + columns) of a matrix, with gaps in it."""

    def __init__(self, layout, rows, columns, precision, first=0):
        self.precision = precision
        atoms = precision.nbytes(columns) // ATOM
        period = {"rows": 1, "cube": rows + 1, "panel": 8}[layout]
        surface, line = period * ATOM, period * ATOM * (atoms + 1)
        self.memory = np.full(-(-rows // period) * line, POISON, np.uint8)
        self.piece = Piece(self.memory.ctypes.data, period, line, surface, first, columns)
        row, byte = np.ogrid[:rows, : atoms * ATOM]
        self.index = (
            row // period * line + row % period * ATOM + byte // ATOM * surface + byte % ATOM
        )

    @classmethod
    def of(cls, layout, x, first=0):
        atoms = cls(layout, *x.shape, Precision.of(x.dtype), first)
        atoms.memory[atoms.index] = device_bytes(x)
        return atoms

    def read(self):
        """The matrix, after a check that the gaps are untouched. An int4 stays packed."""
        assert (np.delete(self.memory, self.index.ravel()) == POISON).all()
        data = self.memory[self.index]
        return data if self.precision == Precision.INT4 else data.view(self.precision.dtype)


def table(*atoms):
    return np.array([each.piece for each in atoms], np.int64)


def views(x):
    """The same matrix behind dense, transposed, reversed and gapped strides."""
    gapped = np.repeat(x, 2, axis=1)[:, ::2]
    return [x, np.asfortranarray(x), x[::-1, ::-1].copy()[::-1, ::-1], gapped]


def rotated(x):
    """Each row, padded to blocks of 64, after the orthonormal Hadamard transform."""
    hadamard = np.ones((1, 1))
    for _ in range(6):
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    x = np.pad(x.astype(np.float64), ((0, 0), (0, -x.shape[1] % 64)))
    return (x.reshape(-1, 64) @ hadamard / 8).reshape(x.shape)


def scales_of(x, mode):
    """The scale of each row."""
    if mode == QUANTIZE:
        return np.abs(rotated(x)).max(axis=1) / 127
    x = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    return 2.0 ** np.maximum(np.frexp(np.abs(x).max(axis=1))[1] - 15, -149)


def is_encoding(result, x, mode):
    """Whether each row of `result` is that of x, encoded and then padded with zeros."""
    exact = (rotated(x) if mode == QUANTIZE else x.astype(np.float64)) / scales_of(x, mode)[:, None]
    exact = padded(exact, result.shape)
    if mode == QUANTIZE:
        return np.abs(result - exact).max() < 0.5001
    return np.array_equal(result, exact.astype(np.float16), equal_nan=True)


def padded(x, shape):
    out = np.zeros(shape, x.dtype)
    out[: x.shape[0], : x.shape[1]] = x
    return out


def unpacked(weights, depth, precision):
    """B[K, N] from the bytes of weights, for whole-byte types with runs of 32."""
    blocks = weights.view(precision.dtype).reshape(-1, depth // 32, precision.group, 32)
    return blocks.transpose(1, 3, 0, 2).reshape(depth, -1)
