"""Macenko et al., "A method for normalizing histology slides for quantitative analysis", 2009.

Departures: the stains are estimated once for a slide, not for each tile; a pixel counts as stained
if any channel absorbs, so that pale eosin does; and the scaling of each stain is bounded.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.reader import Pixels

# The customary target: haematoxylin and eosin as columns, and their 99th-percentile amounts.
_TARGET_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
_TARGET_AMOUNTS = np.array([1.9705, 1.0308])
_LIGHT = 240
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / _LIGHT)
_LEAST_ANGLE_RADIANS = np.radians(4)
_MOST_GAIN = 4.0


@dataclass(frozen=True)
class Macenko:
    matrix: tuple[tuple[float, ...], ...]
    """3 × 3, from the slide's optical densities to the target's."""

    @classmethod
    def fit(cls, stained: Pixels) -> Self:
        """From (n, 3) pixels of tissue."""
        density = _DENSITY[stained].astype(np.float64)
        unmix = np.linalg.pinv(_stain_vectors(density))
        amounts = np.percentile(density @ unmix.T, 99, axis=0)
        gains = _TARGET_AMOUNTS / np.maximum(amounts, _TARGET_AMOUNTS / _MOST_GAIN)
        return cls(tuple(map(tuple, ((_TARGET_STAINS * gains) @ unmix).tolist())))

    def normalise(self, tiles: Pixels) -> None:
        """In place, on (n, height, width, 3). A tile at a time stays in the processor's cache."""
        to_log_light = np.column_stack([-np.array(self.matrix), np.full(3, np.log(_LIGHT))])
        for tile in tiles:
            log_light = cv2.transform(cv2.LUT(tile, _DENSITY), to_log_light)
            np.minimum(log_light, np.log(255, dtype=np.float32), out=log_light)
            cv2.convertScaleAbs(np.exp(log_light, out=log_light), dst=tile)


def _stain_vectors(density: NDArray[np.float64]) -> NDArray[np.float64]:
    """The extreme directions in the plane that holds most of the densities."""
    plane = np.linalg.eigh(density.T @ density).eigenvectors[:, [2, 1]]
    plane[:, 0] *= np.sign(plane[:, 0].sum())
    along, across = (density @ plane).T
    angles = np.percentile(np.arctan2(across, along), [1, 99])
    if np.ptp(angles) < _LEAST_ANGLE_RADIANS:
        # One colour can't be split into two stains.
        return _TARGET_STAINS
    vectors = plane @ np.array([np.cos(angles), np.sin(angles)])
    # Haematoxylin absorbs more red than eosin does.
    return np.asarray(vectors[:, np.argsort(-vectors[0])])
