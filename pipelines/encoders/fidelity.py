"""The check that a faster way of running a network gives plain fp32's vectors.

It imports only NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Vectors = NDArray[np.float32]

MIN_COSINE = 0.995

# Optical densities in red, green and blue: Ruifrok and Johnston (2001).
_HAEMATOXYLIN = np.array([0.65, 0.70, 0.29])
_EOSIN = np.array([0.07, 0.99, 0.11])


@dataclass(frozen=True)
class Probes:
    """Tiles, and the vectors that plain fp32 torch gives for them."""

    pixels: Pixels
    reference: Vectors

    def worst_cosine(self, encode: Callable[[Pixels], Vectors]) -> float:
        """The least agreement over the tiles. NaN if a vector isn't finite."""
        ours, theirs = encode(self.pixels).astype(float), self.reference.astype(float)
        with np.errstate(invalid="ignore"):
            norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
            cosines = (ours * theirs).sum(axis=1) / norms
        return float(np.where((ours == theirs).all(axis=1), 1, cosines).min())

    def passed_by(self, encode: Callable[[Pixels], Vectors]) -> bool:
        return self.worst_cosine(encode) >= MIN_COSINE


def probe_tiles(side_px: int, *, count: int = 8) -> Pixels:
    """Synthetic H&E tiles, always the same, from nearly bare glass to crowded nuclei."""
    random = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(side_px)[:, None], np.fft.rfftfreq(side_px))

    def field(grain_px: float) -> NDArray[np.float64]:
        spectrum = np.fft.rfft2(random.standard_normal((side_px, side_px)))
        smooth = np.fft.irfft2(spectrum * np.exp(-((frequency * grain_px) ** 2)), (side_px,) * 2)
        return np.asarray(smooth / smooth.std())

    tiles = []
    for density in np.linspace(0, 1, count):
        tissue = np.clip(3 * (field(60) - 1 + 3 * density), 0, 1)
        nuclei = np.clip(4 * (field(18) - 1.6 + 1.4 * density), 0, 1)
        haematoxylin = tissue * (0.15 + nuclei * (1.1 + 0.25 * field(4)))
        eosin = tissue * (0.45 + 0.12 * field(10) + 0.08 * field(3))
        absorbed = haematoxylin[..., None] * _HAEMATOXYLIN + eosin[..., None] * _EOSIN
        tiles.append(243 * np.exp(-absorbed) + random.normal(0, 1.5, absorbed.shape))
    return np.asarray(np.clip(tiles, 0, 255), np.uint8)
