"""Reinhard et al., "Color transfer between images", 2001.

Departures: CIELAB stands in for lαβ, as is usual in pathology; the statistics are those of a whole
slide's tissue, without its glass; and the scaling of each channel is bounded.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from eigenslide.pipelines.slides.reader import Pixels

# Measured on colour-normalised colorectal H&E (Kather, Zenodo 2530835), in OpenCV's 8-bit CIELAB.
_TARGET_MEAN = np.array([145.5, 159.8, 110.5])
_TARGET_STD = np.array([35.4, 7.8, 6.8])
_MOST_GAIN = 4.0


@dataclass(frozen=True)
class Reinhard:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def fit(cls, stained: Pixels) -> Self:
        """From (n, 3) pixels of tissue."""
        lab = cv2.cvtColor(stained[None], cv2.COLOR_RGB2Lab)[0]
        return cls(tuple(lab.mean(axis=0).tolist()), tuple(lab.std(axis=0).tolist()))

    def normalise(self, tiles: Pixels) -> None:
        """In place, on (n, height, width, 3). A tile at a time stays in the processor's cache."""
        gains = _TARGET_STD / np.maximum(self.std, _TARGET_STD / _MOST_GAIN)
        mapped = (np.arange(256)[:, None, None] - np.array(self.mean)) * gains + _TARGET_MEAN
        table = np.rint(mapped).clip(0, 255).astype(np.uint8)
        for tile in tiles:
            lab = cv2.LUT(cv2.cvtColor(tile, cv2.COLOR_RGB2Lab), table)
            cv2.cvtColor(lab, cv2.COLOR_Lab2RGB, dst=tile)
