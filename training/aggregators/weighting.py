"""How much each patient, and each of a patient's summaries, counts in a fit."""

from itertools import chain

import numpy as np

from eigenslide.store.errors import InputError
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.base import Bags, Labels


def class_weights(labels: Labels, n_classes: int) -> Array:
    """Inverse class frequencies, scaled so that the average patient weighs 1."""
    counts = np.bincount(labels, minlength=n_classes)
    if not counts.all():
        raise InputError(
            f"every class needs a training patient, but the counts are {counts.tolist()}; "
            "use fewer folds or merge the rare classes"
        )
    return np.asarray(counts.sum() / (n_classes * counts))


def as_table(bags: Bags, labels: Labels, weights: Array) -> tuple[Array, Array, Array]:
    """Stack one-vector summaries: rows, their labels, and their shares of the class's weight."""
    counts = np.array([len(summaries) for summaries in bags])
    row_type = np.dtype((np.float32, len(bags[0][0])))
    rows = np.fromiter(chain.from_iterable(bags), row_type, count=counts.sum())
    shares = weights[np.asarray(labels)] / counts
    return rows, np.repeat(labels, counts), np.repeat(shares, counts)
