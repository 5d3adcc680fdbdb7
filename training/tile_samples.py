"""A few of a slide's vectors, read without the rest."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import one_of, vectors_of
from eigenslide.store.records import SlideRecord
from eigenslide.training.aggregators.bags import Array

SAMPLED_TILES, SAMPLED_VALUES = 128, 1024

_READERS = 4


def thinned(tiles: Array) -> Array:
    """Evenly spaced tiles of one slide, and evenly spaced values of each."""
    return _narrowed(tiles[:: _step(len(tiles))])


def read_thinned(features: FeatureSet, slides: Sequence[SlideRecord]) -> list[Array]:
    """What `thinned` gives for each slide, as the first fold's model sees its tiles."""
    table = features.table()

    def read(slide: SlideRecord) -> Array:
        where = one_of("slide_id", [slide.slide_id])
        if (step := _step(slide.tiles)) > 1:
            numbers = np.sort(table.to_table(["tile"], filter=where)["tile"])[::step]
            where += f" AND tile IN ({', '.join(map(str, numbers))})"
        tiles = vectors_of(table.to_table(["vector"], filter=where))
        return _narrowed(tiles[:, features.recipe.block(0)]).copy()

    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, slides))


def _step(tiles: int) -> int:
    return max(1, tiles // SAMPLED_TILES)


def _narrowed(tiles: Array) -> Array:
    return tiles[:, :: -(-tiles.shape[1] // SAMPLED_VALUES)]
