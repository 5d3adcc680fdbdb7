"""The top tiles of the most confident calls, right and wrong."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eigenslide.pipelines.pictures import tile_pictures
from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.model import TrainedModel
from eigenslide.training.reports.page import jpeg_uri
from eigenslide.training.results import Sheet
from eigenslide.training.sample import Sample
from eigenslide.training.tile_scores import best_first

MOST_OF_A_KIND, TILES_EACH = 4, 6

_TILE_PX = 144
_MOST_BAG_VALUES = 2**28


class Example(NamedTuple):
    patient_id: str
    label: str
    prediction: str
    probability: float
    tiles: list[str]


def examples(
    model: TrainedModel, features: FeatureSet, sample: Sample, sheet: Sheet
) -> dict[str, list[Example]]:
    if features.recipe.tiling is None:
        return {}
    right = sheet.column("label") == sheet.column("prediction")
    found = {
        title: list(_pictured(model, features, sample, sheet, np.flatnonzero(rows)))
        for title, rows in {"Right calls": right, "Wrong calls": ~right}.items()
    }
    return {title: each for title, each in found.items() if each}


def _pictured(
    model: TrainedModel, features: FeatureSet, sample: Sample, sheet: Sheet, rows: np.ndarray
) -> Iterator[Example]:
    ids, labels, called, probabilities = map(
        sheet.column, ("patient_id", "label", "prediction", "probability")
    )
    two = len(model.classes) == 2
    confidence = np.where(two & (called == model.classes[0]), 1 - probabilities, probabilities)
    ranked = rows[best_first(confidence[rows])]
    for name in model.classes[::-1][:MOST_OF_A_KIND]:
        # A patient has a row for each sub-bag where sizes were matched.
        firsts = {str(ids[row]): row for row in ranked[called[ranked] == name][::-1]}
        order = sorted(firsts, key=lambda patient: -confidence[firsts[patient]])
        for patient in order[: max(1, MOST_OF_A_KIND // len(model.classes))]:
            if tiles := _top_tiles(model, features, sample, patient, name):
                row = firsts[patient]
                yield Example(patient, str(labels[row]), name, probabilities[row], tiles)


def _top_tiles(
    model: TrainedModel, features: FeatureSet, sample: Sample, patient: str, called: str
) -> list[str]:
    records = {record.slide_id: record for record in sample.slides[patient]}
    if sum(record.tiles for record in records.values()) * features.recipe.width > _MOST_BAG_VALUES:
        return []
    bag = features.bag_of_slides(records)
    _, scores = model.explain(bag.features, class_index=model.classes.index(called))
    top = best_first(scores)[:TILES_EACH]
    pictures: dict[int, Pixels] = {}
    for place in np.unique(bag.slide_index[top]):
        first = int(np.searchsorted(bag.slide_index, place))
        own = top[bag.slide_index[top] == place] - first
        read = tile_pictures(features, records[bag.slide_ids[place]], own, _TILE_PX)
        pictures |= {first + row: pixels for row, pixels in read.items()}
    return [jpeg_uri(pictures[row], quality=80) for row in top.tolist() if row in pictures]
