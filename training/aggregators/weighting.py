"""How much each patient, and each of a patient's summaries, counts in a fit."""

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
    patients = [np.array(list(summaries), np.float32) for summaries in bags]
    counts = np.array([len(rows) for rows in patients])
    shares = weights[np.asarray(labels)] / counts
    return np.concatenate(patients), np.repeat(labels, counts), np.repeat(shares, counts)
