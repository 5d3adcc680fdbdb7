"""The centre and scale that standardise each feature."""

from collections.abc import Callable

import numpy as np

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.base import Bags

_MOST_PATIENTS = 512


def tile_scaling(
    bags: Bags, moments: Callable[[Array], tuple[Array, Array]], rng: np.random.Generator
) -> tuple[Array, Array]:
    """Pool each bag's mean and variance, so that a large bag counts no more than a small one."""
    patients = rng.permutation(len(bags))[:_MOST_PATIENTS].tolist()
    sums = sum(_raw_moments(*moments(bags[patient][0])) for patient in patients)
    centre, square = np.asarray(sums) / len(patients)
    return centre, usable_scale(centre, square - centre**2)


def _raw_moments(mean: Array, variance: Array) -> Array:
    mean = mean.astype(np.float64)
    return np.stack([mean, variance + mean**2])


def usable_scale(centre: Array, variance: Array) -> Array:
    """Standard deviations, kept from magnifying features that barely vary in training.

    Such a feature, a nearly dead ReLU for one, would swamp the rest in a new patient.
    """
    deviation = np.sqrt(np.maximum(variance, 0))
    varies = deviation > np.abs(centre) * np.finfo(np.float32).eps
    if not varies.any():
        return np.ones_like(deviation)
    typical = np.median(deviation[varies])
    floor = np.where(varies, typical / 100, np.maximum(typical, np.abs(centre)))
    return np.asarray(np.maximum(deviation, floor))
