"""Walking over a bag of any size in bounded memory, and in an order that its content decides."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BLOCK_VALUES = 1 << 22


def blocks(count: int, *, values_each: int) -> list[slice]:
    """Cut `count` rows, or columns, into runs of about four million values."""
    step = max(1, _BLOCK_VALUES // values_each)
    return [slice(start, start + step) for start in range(0, count, step)]


def canonical_order(features: Array) -> NDArray[np.intp]:
    """Indices that sort tiles by their bytes: any shuffle of a bag sorts to the same array."""
    rows = np.ascontiguousarray(features)
    return np.argsort(rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0], kind="stable")


def widened(features: Array) -> NDArray[np.float32]:
    """A single-precision copy of finite values. NumPy converts halves one at a time."""
    if features.dtype != np.float16:
        return features.astype(np.float32)
    # Move sign, exponent and fraction to their places, and then correct the exponent's bias.
    bits = np.left_shift(features.view(np.int16), 13, dtype=np.int32)
    bits &= ~0x70000000
    values = bits.view(np.float32)
    values *= np.float32(2.0**112)
    return values


def mean_tile(features: Array) -> NDArray[np.float64]:
    """The mean of the tiles. NumPy widens them a buffer at a time, so nothing is copied."""
    return np.asarray(features.mean(axis=0, dtype=np.float64))


def project(features: Array, direction: Array) -> NDArray[np.float64]:
    """Each tile's dot product with one direction."""
    return np.asarray(np.einsum("nd,d->n", features, direction, dtype=np.float64))
