"""t-SNE maps of tiles and of eigenvectors, as in CIMIL-CRC's paper."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from sklearn.manifold import TSNE

from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.pca import principal_components
from eigenslide.training.reports.charts import chart, lines
from eigenslide.training.reports.page import Picture
from eigenslide.training.sample import Sample
from eigenslide.training.tile_samples import read_thinned

MOST_PATIENTS, POINTS_EACH = 100, 4

_FEWEST_POINTS, _FEWEST_VALUES, _MOST_VALUES = 10, 3, 30
_ITERATIONS = 400


def maps(features: FeatureSet, seen: Sample, *, seed: int) -> list[Picture]:
    """Of as many patients from each class, and one slide of each."""
    if features.recipe.holds == "probabilities" or features.recipe.fold_width < _FEWEST_VALUES:
        return []
    cohort, random = seen.cohort, np.random.default_rng(seed)
    each = max(1, MOST_PATIENTS // len(cohort.classes))
    by_class = (np.flatnonzero(cohort.labels == label) for label in range(len(cohort.classes)))
    rows = np.concatenate([random.permutation(members)[:each] for members in by_class])
    bags = read_thinned(features, [seen.slides[cohort.patient_ids[row]][0] for row in rows])
    points = {
        "tiles": [random.permutation(bag)[:POINTS_EACH] for bag in bags],
        "leading eigenvectors": [principal_components(bag, POINTS_EACH)[1] for bag in bags],
    }
    return [
        _map(
            np.concatenate(own),
            np.repeat(cohort.labels[rows], [len(part) for part in own]),
            cohort.classes,
            f"t-SNE of up to {POINTS_EACH} {what} from each of {len(rows)} training patients.",
            seed,
        )
        for what, own in points.items()
        if len(np.unique(np.concatenate(own), axis=0)) >= _FEWEST_POINTS
    ]


def _map(points: Array, labels: Array, classes: Sequence[str], caption: str, seed: int) -> Picture:
    mean, vectors, _ = principal_components(points, _MOST_VALUES)
    reduced = (points - mean) @ vectors.T
    places = TSNE(
        perplexity=min(30, len(points) / 4),
        init="pca" if len(vectors) > 1 else "random",
        max_iter=_ITERATIONS,
        random_state=seed,
    ).fit_transform(reduced)

    def draw(axes: Axes) -> None:
        series = {name: tuple(places[labels == label].T) for label, name in enumerate(classes)}
        lines(series, axes, linestyle="", marker="o", markersize=3, alpha=0.7)
        axes.set(xticks=[], yticks=[])

    return chart(draw, caption)
