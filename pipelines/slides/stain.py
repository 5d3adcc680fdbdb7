"""Estimating one slide's stain from a sample of its tiles, and normalising it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.store.recipe import Stain

# The customary target: haematoxylin and eosin as columns, and their 99th-percentile amounts.
_TARGET_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
_TARGET_AMOUNTS = np.array([1.9705, 1.0308])
_LIGHT = 240
_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / _LIGHT)
_MIN_ANGLE_RADIANS = np.radians(4)
_MAX_GAIN = 4.0

# Measured on colour-normalised colorectal H&E (Kather, Zenodo 2530835), in OpenCV's 8-bit CIELAB.
_TARGET_LAB_MEAN = np.array([145.5, 159.8, 110.5])
_TARGET_LAB_STD = np.array([35.4, 7.8, 6.8])

_SAMPLE_TILES = 64
_SAMPLE_SIDE_PX = 56
_MIN_STAINED_PX = 200
# Macenko's optical density of 0.15 at one end, and black at the other.
_PALEST, _DARKEST = 205, 30


@dataclass(frozen=True)
class Macenko:
    """Macenko et al., "A method for normalizing histology slides for quantitative analysis", 2009.

    Departures: the stains are estimated once for a slide, not for each tile; a pixel counts as
    stained if any channel absorbs, so that pale eosin does; and each stain's scaling is bounded.
    """

    matrix: tuple[tuple[float, ...], ...]
    """3 × 3, from the slide's optical densities to the target's."""

    @classmethod
    def fit(cls, stained: Pixels) -> Self:
        """From (n, 3) pixels of tissue."""
        density = _DENSITY[stained].astype(np.float64)
        unmix = np.linalg.pinv(_stain_vectors(density))
        amounts = np.percentile(density @ unmix.T, 99, axis=0)
        gains = _TARGET_AMOUNTS / np.maximum(amounts, _TARGET_AMOUNTS / _MAX_GAIN)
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
    if np.ptp(angles) < _MIN_ANGLE_RADIANS:
        # One colour can't be split into two stains.
        return _TARGET_STAINS
    vectors = plane @ np.array([np.cos(angles), np.sin(angles)])
    # Haematoxylin absorbs more red than eosin does.
    return np.asarray(vectors[:, np.argsort(-vectors[0])])


@dataclass(frozen=True)
class Reinhard:
    """Reinhard et al., "Color transfer between images", 2001.

    Departures: CIELAB stands in for lαβ, as is usual in pathology; the statistics are those of a
    whole slide's tissue, without its glass; and the scaling of each channel is bounded.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def fit(cls, stained: Pixels) -> Self:
        """From (n, 3) pixels of tissue."""
        lab = cv2.cvtColor(stained[None], cv2.COLOR_RGB2Lab)[0]
        return cls(tuple(lab.mean(axis=0).tolist()), tuple(lab.std(axis=0).tolist()))

    def normalise(self, tiles: Pixels) -> None:
        """In place, on (n, height, width, 3). A tile at a time stays in the processor's cache."""
        gains = _TARGET_LAB_STD / np.maximum(self.std, _TARGET_LAB_STD / _MAX_GAIN)
        mapped = (np.arange(256)[:, None, None] - np.array(self.mean)) * gains + _TARGET_LAB_MEAN
        table = np.rint(mapped).clip(0, 255).astype(np.uint8)
        for tile in tiles:
            lab = cv2.LUT(cv2.cvtColor(tile, cv2.COLOR_RGB2Lab), table)
            cv2.cvtColor(lab, cv2.COLOR_Lab2RGB, dst=tile)


type StainEstimate = Macenko | Reinhard

_METHODS: dict[Stain, type[StainEstimate]] = {"macenko": Macenko, "reinhard": Reinhard}


def sample_positions(count: int) -> NDArray[np.intp]:
    """Which of a slide's tiles the estimate rests on: the same ones every time."""
    return np.sort(np.random.RandomState(0).permutation(count)[:_SAMPLE_TILES])


def estimate_stain(method: Stain, tiles: Iterable[Pixels]) -> StainEstimate | None:
    """None if the tiles are all but blank. They are then left as they are."""
    stained = [np.empty((0, 3), np.uint8)]
    for tile in tiles:
        step = max(1, len(tile) // _SAMPLE_SIDE_PX)
        pixels = tile[::step, ::step].reshape(-1, 3)
        stained.append(pixels[(pixels.min(axis=1) <= _PALEST) & (pixels.max(axis=1) >= _DARKEST)])
    sample = np.concatenate(stained)
    return _METHODS[method].fit(sample) if len(sample) >= _MIN_STAINED_PX else None
