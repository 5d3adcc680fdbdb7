"""The pictures of a search's report: curves, t-SNE maps and top tiles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from sklearn.calibration import calibration_curve
from sklearn.manifold import TSNE
from sklearn.metrics import precision_recall_curve, roc_curve

from eigenslide.core.arrays import Array
from eigenslide.pipelines.pictures import tile_pictures
from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.aggregators.summaries import principal_components
from eigenslide.training.data.bags import read_thinned
from eigenslide.training.data.dataset import Sample
from eigenslide.training.model.predictor import best_first
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.reports.page import MUTED, Picture, chart, jpeg_uri, lines
from eigenslide.training.tuning.results import Sheet

_MOST_BINS, _PATIENTS_PER_BIN = 10, 15

Curve = Callable[[Array, Array, Array], tuple[Array, Array]]

MOST_PATIENTS, POINTS_EACH = 100, 4

_FEWEST_POINTS, _FEWEST_VALUES, _MOST_VALUES = 10, 3, 30
_ITERATIONS = 400

MOST_OF_A_KIND, TILES_EACH = 4, 6

_TILE_PX = 144
_MOST_BAG_VALUES = 2**28


def roc_within(truth: Array, scores: Array, models: Array) -> tuple[Array, Array]:
    """The mean of each model's own ROC curve, weighted so that its area is the AUROC."""
    each = [(truth[models == m], scores[models == m]) for m in np.unique(models)]
    pairs = np.array([own.sum() * (~own).sum() for own, _ in each])
    own_curves = [roc_curve(*own)[:2] for own, count in zip(each, pairs, strict=True) if count]
    if not own_curves:
        return np.empty(0), np.empty(0)
    # Just before and just after each corner, so that vertical steps stay vertical.
    corners = np.unique(np.concatenate([x for x, _ in own_curves]))
    x = (corners[:, None] + (-1e-9, 1e-9)).ravel()
    heights = [np.interp(x, *curve) for curve in own_curves]
    return x.clip(0, 1), np.average(heights, axis=0, weights=pairs[pairs > 0])


def curves(
    sheets: Mapping[str, Sheet], classes: Sequence[str], fold_of: Mapping[str, int]
) -> list[Picture]:
    """With two classes, a line for each sheet. With more, one for each class, of the last sheet."""
    if len(classes) == 2:
        wanted = {title: (sheet, classes[1], "probability") for title, sheet in sheets.items()}
        of = f"for {classes[1]}"
    else:
        title, sheet = list(sheets.items())[-1]
        wanted = {name: (sheet, name, f"probability_{name}") for name in classes}
        of = f"of each class against the rest ({title.lower()})"
    groups = {
        title: (sheet.column("label") == name, sheet.column(column), _models(sheet, fold_of))
        for title, (sheet, name, column) in wanted.items()
    }
    patients = min(len(set(sheet.column("patient_id"))) for sheet in sheets.values())
    bins = int(np.clip(patients // _PATIENTS_PER_BIN, 3, _MOST_BINS))

    def drawing(curve: Curve, *, diagonal: bool = True, **style: object) -> Callable[[Axes], None]:
        def draw(axes: Axes) -> None:
            both = {title: group for title, group in groups.items() if len(set(group[0])) == 2}
            if diagonal:
                axes.plot((0, 1), (0, 1), ":", color=MUTED)
            lines({title: curve(*group) for title, group in both.items()}, axes, **style)
            axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))

        return draw

    roc = drawing(roc_within)
    precision = drawing(
        lambda truth, p, _: precision_recall_curve(truth, p, drop_intermediate=True)[1::-1],
        diagonal=False,
        drawstyle="steps-post",
    )
    calibration = drawing(
        lambda truth, p, _: calibration_curve(truth, p, n_bins=bins, strategy="quantile")[::-1],
        marker="o",
    )
    return [
        chart(roc, f"ROC {of}.", x="1 − specificity", y="Sensitivity"),
        chart(precision, f"Precision and recall {of}.", x="Recall", y="Precision"),
        chart(calibration, f"Calibration {of}.", x="Probability given", y="Share observed"),
    ]


def _models(sheet: Sheet, fold_of: Mapping[str, int]) -> Array:
    """A number for each fold and draw, within which scores may be compared."""
    folds = np.array([fold_of.get(patient, 0) for patient in sheet.column("patient_id")])
    draws = sheet.column("draw") if "draw" in sheet.columns else np.zeros_like(folds)
    return np.asarray(folds * (draws.max() + 1) + draws)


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
