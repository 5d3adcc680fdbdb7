"""Each fold's linear layer from a tile's vector to class probabilities."""

import base64

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from eigenslide.store.recipe import Folds


def packed(heads: NDArray[np.floating]) -> str:
    """(folds, classes, channels + 1), with the intercepts last, as text for `Folds.heads`."""
    return base64.b64encode(heads.astype("<f4").tobytes()).decode()


def heads_of(folds: Folds) -> NDArray[np.float32]:
    values = np.frombuffer(base64.b64decode(folds.heads), "<f4")
    return values.reshape(folds.count, len(folds.classes), -1).copy()


def first_kept_class(n_classes: int) -> int:
    """Of two classes, only the positive one's probability is stored."""
    return int(n_classes == 2)


def tile_probabilities(
    vectors: NDArray[np.floating], heads: NDArray[np.float32], *, blocks: int
) -> NDArray[np.float32]:
    """The folds' probabilities side by side, from one block of each vector for all or for each.

    A block that is longer than the head is a feature map, and is averaged over its positions.
    """
    n_classes, channels = heads.shape[1], heads.shape[2] - 1
    pooled = vectors.reshape(len(vectors), blocks, -1, channels).mean(axis=2, dtype=np.float32)
    logits = heads[..., :-1] @ pooled.transpose(1, 2, 0) + heads[..., -1:]
    kept = softmax(logits.transpose(2, 0, 1), axis=2)[..., first_kept_class(n_classes) :]
    return np.asarray(kept.reshape(len(vectors), -1), np.float32)
