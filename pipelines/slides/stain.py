"""Estimating one slide's stain from a sample of its tiles."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.macenko import Macenko
from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.pipelines.slides.reinhard import Reinhard
from eigenslide.store.recipe import Stain

StainEstimate: TypeAlias = Macenko | Reinhard

_METHODS: dict[Stain, type[StainEstimate]] = {"macenko": Macenko, "reinhard": Reinhard}
_SAMPLE_TILES = 64
_SAMPLE_SIDE_PX = 56
_LEAST_STAINED_PX = 200
# Macenko's optical density of 0.15 at one end, and black at the other.
_PALEST, _DARKEST = 205, 30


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
    return _METHODS[method].fit(sample) if len(sample) >= _LEAST_STAINED_PX else None
