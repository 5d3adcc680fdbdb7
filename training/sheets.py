"""The tables that let someone else check a reported number."""

import json
from collections.abc import Sequence

import numpy as np

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import NO_FOLD
from eigenslide.training.evaluation.metrics import Calls
from eigenslide.training.results import Sheet, Trial
from eigenslide.training.sample import Sample


def score_sheet(sample: Sample, final: Calls, image: Calls) -> Sheet:
    """A row for each patient, or for each sub-bag where sizes were matched."""
    classes, draws = sample.cohort.classes, final.predictions.shape[1]
    by_class = [f"probability_{name}" for name in classes] if len(classes) > 2 else []
    rows: list[list[object]] = []
    for patient, draw in np.ndindex(final.predictions.shape):
        predicted, probabilities = (
            final.predictions[patient, draw],
            final.probabilities[patient, draw],
        )
        shown = predicted if by_class else 1
        rows.append(
            [
                sample.cohort.patient_ids[patient],
                classes[sample.cohort.labels[patient]],
                float(probabilities[shown]),
                classes[predicted],
                float(image.probabilities[patient, draw, shown]),
                *probabilities[: len(by_class)].tolist(),
                *[draw] * (draws > 1),
            ]
        )
    columns = ["patient_id", "label", "probability", "prediction", "image_probability"]
    return Sheet([*columns, *by_class, *["draw"] * (draws > 1)], rows)


def fold_sheet(sample: Sample, folds: Array) -> Sheet:
    cohort = sample.cohort
    columns = zip(
        cohort.patient_ids, cohort.labels, folds.tolist(), sample.sizes.tolist(), strict=True
    )
    return Sheet(
        ["patient_id", "label", "fold", "tiles"],
        [[p, cohort.classes[label], None if f == NO_FOLD else f, n] for p, label, f, n in columns],
    )


def leaderboard_sheet(trials: Sequence[Trial]) -> Sheet:
    return Sheet(
        ["aggregator", "settings", "state", "folds", "selection_auroc"],
        [
            [t.aggregator, json.dumps(t.settings), t.state, len(t.fold_aurocs), t.selection_auroc]
            for t in trials
        ],
    )
