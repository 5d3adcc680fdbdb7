"""The pictures of a search's report: curves, t-SNE maps and top tiles."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.manifold import TSNE

from eigenslide.core.arrays import Array
from eigenslide.pipelines.pictures import tile_pictures
from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.aggregators.summaries import principal_components
from eigenslide.training.data.bags import read_thinned
from eigenslide.training.data.dataset import Dataset
from eigenslide.training.model.predictor import best_first
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.reports.page import (
    Picture,
    jpeg_uri,
    picture_of,
)
from eigenslide.training.tasks.base import Chart
from eigenslide.training.tasks.predictions import Predictions

MAX_PATIENTS, POINTS_EACH = 100, 4

_MIN_POINTS, _MIN_VALUES, _MAX_VALUES = 10, 3, 30
_ITERATIONS = 400

TILES_EACH = 6

_TILE_PX = 144
_MAX_BAG_VALUES = 2**28


def maps(features: FeatureSet, train: Dataset, *, seed: int) -> list[Picture]:
    """Of as many patients from each class, and one slide of each."""
    if features.recipe.holds == "probabilities" or features.recipe.fold_width < _MIN_VALUES:
        return []
    (codes, names, _), random = train.strata, np.random.default_rng(seed)
    each = max(1, MAX_PATIENTS // len(names))
    strata = (np.flatnonzero(codes == code) for code in range(len(names)))
    rows = np.concatenate([random.permutation(members)[:each] for members in strata])
    bags = read_thinned(features, [train.slides[train.patient_ids[row]][0] for row in rows])
    points = {
        "tiles": [random.permutation(bag)[:POINTS_EACH] for bag in bags],
        "leading eigenvectors": [principal_components(bag, POINTS_EACH)[1] for bag in bags],
    }
    return [
        _map(
            np.concatenate(own),
            np.repeat(codes[rows], [len(part) for part in own]),
            names,
            f"t-SNE of up to {POINTS_EACH} {what} from each of {len(rows)} training patients.",
            seed,
        )
        for what, own in points.items()
        if len(np.unique(np.concatenate(own), axis=0)) >= _MIN_POINTS
    ]


def _map(points: Array, labels: Array, classes: Sequence[str], caption: str, seed: int) -> Picture:
    mean, vectors, _ = principal_components(points, _MAX_VALUES)
    reduced = (points - mean) @ vectors.T
    places = TSNE(
        perplexity=min(30, len(points) / 4),
        init="pca" if len(vectors) > 1 else "random",
        max_iter=_ITERATIONS,
        angle=0.8,
        random_state=seed,
    ).fit_transform(reduced)

    series = {name: tuple(places[labels == label].T) for label, name in enumerate(classes)}
    return picture_of(Chart(caption, "", "", series, "points"))


class Pictured(NamedTuple):
    patient_id: str
    sentence: str
    tiles: list[str]


def examples(
    model: TrainedModel, features: FeatureSet, dataset: Dataset, predictions: Predictions
) -> dict[str, list[Pictured]]:
    """The top tiles of the patients that the task finds most telling."""
    found = defaultdict(list)
    for title, chosen in model.task.examples(predictions).items() if features.recipe.tiling else ():
        for row, score_index, sentence in chosen:
            patient = predictions.patients.ids[row]
            if tiles := _top_tiles(model, features, dataset, patient, score_index):
                found[title].append(Pictured(patient, sentence, tiles))
    return found


def _top_tiles(
    model: TrainedModel, features: FeatureSet, dataset: Dataset, patient: str, score_index: int
) -> list[str]:
    records = {record.slide_id: record for record in dataset.slides[patient]}
    if sum(record.tiles for record in records.values()) * features.recipe.width > _MAX_BAG_VALUES:
        return []
    bag = features.bag_of_slides(records)
    _, scores = model.explain(bag.features, class_index=score_index)
    top = best_first(scores)[:TILES_EACH]
    pictures: dict[int, Pixels] = {}
    for place in np.unique(bag.slide_index[top]):
        first = int(np.searchsorted(bag.slide_index, place))
        own = top[bag.slide_index[top] == place] - first
        read = tile_pictures(features, records[bag.slide_ids[place]], own, _TILE_PX)
        pictures |= {first + row: pixels for row, pixels in read.items()}
    return [jpeg_uri(pictures[row], quality=80) for row in top.tolist() if row in pictures]
