"""A patient's tile scores, slide by slide."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eigenslide.store.records import Bag, SlideRecord
from eigenslide.training.aggregators.bags import Array

_SCALE_PERCENTILES = (1, 99)


@dataclass(frozen=True)
class ScoredSlide:
    record: SlideRecord
    coords: Array
    scores: Array
    scale: tuple[float, float]
    """The scores of the coldest and the hottest colour. All of a patient's slides share them."""

    @property
    def heat(self) -> Array:
        """Each tile's place on the scale, from 0 to 1."""
        low, high = self.scale
        return np.asarray(np.clip((self.scores - low) / ((high - low) or 1), 0, 1))


def best_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def by_slide(bag: Bag, scores: Array, records: Sequence[SlideRecord]) -> list[ScoredSlide]:
    """`records` are those of the bag's slides, in its order."""
    low, high = np.percentile(scores, _SCALE_PERCENTILES)
    if low == high:
        low, high = scores.min(), scores.max()
    rows = (bag.slide_index == place for place in range(len(records)))
    return [
        ScoredSlide(record, bag.coords[own], scores[own], (float(low), float(high)))
        for record, own in zip(records, rows, strict=True)
    ]
