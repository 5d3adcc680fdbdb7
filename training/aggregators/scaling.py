"""The divisor that standardises each feature."""

import numpy as np

from eigenslide.training.aggregators.bags import Array


def usable_scale(centre: Array, variance: Array) -> Array:
    """Standard deviations, kept from magnifying features that barely vary in training.

    Such a feature, a nearly dead ReLU for one, would swamp the rest in a new patient.
    """
    deviation = np.sqrt(np.maximum(variance, 0))
    varies = deviation > np.abs(centre) * np.finfo(np.float32).eps
    if not varies.any():
        return np.ones_like(deviation)
    typical = np.median(deviation[varies])
    return np.where(
        varies, np.maximum(deviation, typical / 100), np.maximum(typical, np.abs(centre))
    )
