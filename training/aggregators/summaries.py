"""What is computed once from a bag, before any model is fitted."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import astuple, dataclass

import numpy as np

from eigenslide.core.arrays import Array, blocks, canonical_order, mean_tile, widened
from eigenslide.core.errors import InputError

# Vectors are stored as fp16, so a direction this much weaker than the first is rounding error.
_SMALLEST_SPREAD = float(np.finfo(np.float16).eps)

_MAX_EXACT_SIDE, _SAMPLED_TILES, _FAST_RANK, _EXTRA_RANK = 256, 2048, 90, 10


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
    return mean, _signed(vectors), np.sqrt(squares / n_tiles)


def fast_components(features: Array, count: int) -> tuple[Array, Array, Array]:
    """The same, but for a large bag by subspace iteration (Halko et al. 2011) on some tiles.

    The mean is then that of the sample.
    """
    if len(features) > _SAMPLED_TILES:
        spaced = np.arange(_SAMPLED_TILES) * len(features) // _SAMPLED_TILES
        features = features[canonical_order(features)[spaced]]
    rank = max(count, _FAST_RANK) + _EXTRA_RANK
    if min(features.shape) <= max(_MAX_EXACT_SIDE, rank):
        return principal_components(features, count)
    centred = widened(features[canonical_order(features)])
    centred -= (mean := centred.mean(axis=0))
    basis = np.random.default_rng(0).standard_normal((features.shape[1], rank), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    projected = (centred @ basis).astype(float)
    rotation, squares = _leading(projected.T @ projected, count)
    return mean, _signed((rotation @ basis.T).astype(np.float32)), np.sqrt(squares / len(centred))


def _signed(vectors: Array) -> Array:
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1)[:, None], axis=1)
    return np.asarray(vectors * np.sign(largest))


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


@dataclass(frozen=True)
class Summary(ABC):
    """A function of one bag that uses no label and no other patient, so it can be cached."""

    @property
    def key(self) -> str:
        """Stable text that names the computation, such as `components-90`."""
        return "-".join([type(self).__name__.lower(), *map(str, astuple(self))])

    @abstractmethod
    def compute(self, features: Array) -> Array:
        """Summarise a bag of (N, D) tiles, N ≥ 1."""

    def serves(self, need: Summary) -> bool:
        """Whether an aggregator that asks for `need` may be given this instead."""
        return self == need


def merge(needs: Iterable[Summary]) -> dict[Summary, Summary]:
    """Map each need to the summary to compute for it, so that as few as possible are computed."""
    served = {need: need for need in needs}
    for need in served:
        for other in served:
            if other.serves(served[need]):
                served[need] = other
    return served


@dataclass(frozen=True)
class Tiles(Summary):
    """The bag itself, (N, D), uncopied. There is nothing to cache."""

    def compute(self, features: Array) -> Array:
        return features


@dataclass(frozen=True)
class Mean(Summary):
    """Each feature's mean, (D,)."""

    def compute(self, features: Array) -> Array:
        return mean_tile(features).astype(np.float32)


@dataclass(frozen=True)
class Max(Summary):
    """Each feature's maximum, (D,)."""

    def compute(self, features: Array) -> Array:
        return np.asarray(features.max(axis=0), np.float32)


@dataclass(frozen=True)
class Components(Summary):
    """The mean and k ≤ `count` principal components, (1 + k, D + 1). `unpack` separates them."""

    count: int

    def compute(self, features: Array) -> Array:
        mean, vectors, spreads = self._decompose(features)
        packed = np.zeros((1 + len(vectors), len(mean) + 1), np.float32)
        packed[0, :-1] = mean
        packed[1:, :-1] = vectors
        # Per feature, a spread fits in fp16 whenever the features do.
        packed[1:, -1] = spreads / len(mean) ** 0.5
        return packed

    def _decompose(self, features: Array) -> tuple[Array, Array, Array]:
        return principal_components(features, self.count)

    def unpack(self, packed: Array) -> tuple[Array, Array, Array]:
        """The mean, unit eigenvectors and spreads in this summary, or in one that serves it."""
        mean, rows = packed[0, :-1], packed[1 : 1 + self.count]
        return mean, rows[:, :-1], rows[:, -1].astype(np.float32) * len(mean) ** 0.5

    def serves(self, need: Summary) -> bool:
        return type(need) is type(self) and need.count <= self.count


@dataclass(frozen=True)
class FastComponents(Components):
    """The same, with the eigenvectors of a large bag estimated."""

    def _decompose(self, features: Array) -> tuple[Array, Array, Array]:
        return mean_tile(features), *fast_components(features, self.count)[1:]

    def serves(self, need: Summary) -> bool:
        """Beyond a fixed rank, the count changes the first vectors too."""
        return super().serves(need) and (self.count <= _FAST_RANK or need == self)


@dataclass(frozen=True)
class UnusualTiles(Summary):
    """The bag's mean, then up to `count` pairs of an unusual tile and a random one, (1 + 2 k, D).

    A tile is unusual if it lies far out along the bag's principal components (Hotelling's T²), or
    far from the space that they span. A kind of tile shows in the first if there are enough of it
    to make a component, and in the second if not. The random tiles teach a model what to pass over.
    """

    count: int

    def compute(self, features: Array) -> Array:
        (n_tiles, width), order = features.shape, canonical_order(features)
        rank = min(_FAST_RANK, width * 2 // 3, n_tiles // 4)
        mean, vectors, spreads = (a.astype(np.float32) for a in fast_components(features, rank))
        distances = np.empty((2, n_tiles))
        for rows in blocks(n_tiles, values_each=16 * width):
            centred = widened(features[order[rows]]) - mean
            along = np.square(centred @ vectors.T)
            distances[0, rows] = along @ spreads**-2
            distances[1, rows] = np.einsum("nd,nd->n", centred, centred) - along.sum(axis=1)
        low, middle, high = np.quantile(distances, (0.25, 0.5, 0.75), axis=1, keepdims=True)
        scores = ((distances - middle) / np.maximum(high - low, 1e-12)).max(axis=0)
        ranks = np.argsort(-scores, kind="stable"), np.random.default_rng(0).permutation(n_tiles)
        chosen = order[np.column_stack(ranks)[: self.count].ravel()]
        return np.vstack([mean, features[chosen]], dtype=np.float32)

    def unpack(self, packed: Array) -> tuple[Array, Array]:
        """The mean, and the tiles less it."""
        mean, tiles = packed[0], packed[1 : 1 + 2 * self.count]
        return mean, np.subtract(tiles, mean, dtype=np.float32)

    def serves(self, need: Summary) -> bool:
        return isinstance(need, UnusualTiles) and need.count <= self.count


@dataclass(frozen=True)
class MeanProbability(Summary):
    """The mean of the tiles' class probabilities, (classes,)."""

    def compute(self, features: Array) -> Array:
        return mean_tile(class_probabilities(features)).astype(np.float32)


@dataclass(frozen=True)
class Votes(Summary):
    """The share of tiles at which each class is likeliest, (classes,). 0.5 counts as positive."""

    def compute(self, features: Array) -> Array:
        tiles = class_probabilities(features)
        counts = np.bincount(tiles[:, ::-1].argmax(axis=1), minlength=tiles.shape[1])[::-1]
        return (counts / len(tiles)).astype(np.float32)


@dataclass(frozen=True)
class Histogram(Summary):
    """The share of tiles in equal bins of probability: (bins,), or (classes × bins,) past two."""

    bins: int

    def compute(self, features: Array) -> Array:
        cells = self.cells(features)
        counts = np.bincount(cells.ravel(), minlength=cells.shape[1] * self.bins)
        return (counts / len(cells)).astype(np.float32)

    def cells(self, features: Array) -> Array:
        """Where each tile is counted, (N, 1) or (N, classes). A bin includes its lower edge."""
        tiles = class_probabilities(features)
        columns = tiles[:, 1:] if tiles.shape[1] == 2 else tiles
        # Rounded as the probabilities were: a stored 0.7 lies just below the exact edge.
        edges = (np.arange(1, self.bins) / self.bins).astype(features.dtype)
        offsets = self.bins * np.arange(columns.shape[1])
        return np.asarray(np.searchsorted(edges, columns, side="right") + offsets)


def class_probabilities(features: Array) -> Array:
    """Tile probabilities as (N, classes), given those or the positive class's alone, (N, 1)."""
    tiles = features.astype(np.float64)
    if not ((tiles >= 0) & (tiles <= 1)).all():
        raise InputError(
            f"tile probabilities must lie in [0, 1], but these run from {tiles.min():g} to "
            f"{tiles.max():g}; if they are logits, convert them and import them again"
        )
    return np.hstack([1 - tiles, tiles]) if tiles.shape[1] == 1 else tiles
