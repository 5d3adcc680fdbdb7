"""Exact principal components of one bag, from the smaller of its Gram and covariance matrices."""

import numpy as np

from eigenslide.training.aggregators.bags import Array, blocks, canonical_order, mean_tile

# Vectors are stored as fp16, so a direction this much weaker than the first is rounding error.
_SMALLEST_SPREAD = float(np.finfo(np.float16).eps)


def principal_components(features: Array, count: int) -> tuple[Array, Array, Array]:
    """The mean (D,), up to `count` unit eigenvectors (k, D) and the spread along each (k,).

    The PCA is centred, and the spread is the tiles' standard deviation. Vectors beyond the
    numerical rank are dropped, so one tile gives none. Each vector's largest entry is positive.
    """
    n_tiles, width = features.shape
    mean = mean_tile(features)
    # Equal eigenvalues leave the vectors to rounding, which must not depend on the tiles' order.
    order = canonical_order(features)
    decompose = _from_gram if n_tiles <= width else _from_covariance
    vectors, squares = decompose(features, order, mean, min(count, n_tiles - 1, width))
    for vector in vectors:
        vector *= np.sign(vector[np.abs(vector).argmax()])
    return mean, vectors, np.sqrt(squares / n_tiles)


def _from_gram(features: Array, order: Array, mean: Array, count: int) -> tuple[Array, Array]:
    n_tiles, width = features.shape
    runs = blocks(width, values_each=n_tiles)
    gram = np.zeros((n_tiles, n_tiles))
    for columns in runs:
        centred = features[order, columns] - mean[columns]
        gram += centred @ centred.T
    loadings, squares = _leading(gram, count)
    loadings /= np.sqrt(squares)[:, None]
    vectors = np.empty((len(squares), width), np.float32)
    for columns in runs:
        vectors[:, columns] = loadings @ (features[order, columns] - mean[columns])
    return vectors, squares


def _from_covariance(features: Array, order: Array, mean: Array, count: int) -> tuple[Array, Array]:
    n_tiles, width = features.shape
    scatter = np.zeros((width, width))
    for rows in blocks(n_tiles, values_each=width):
        centred = features[order[rows]] - mean
        scatter += centred.T @ centred
    vectors, squares = _leading(scatter, count)
    return vectors.astype(np.float32), squares


def _leading(matrix: Array, count: int) -> tuple[Array, Array]:
    # The whole decomposition, so that the first vectors don't depend on how many are wanted.
    values, vectors = np.linalg.eigh(matrix)
    kept = min(count, np.count_nonzero(values > values[-1] * _SMALLEST_SPREAD**2))
    return vectors.T[::-1][:kept].copy(), values[::-1][:kept]
