"""Scoring a finished model on labelled patients that had no say in it."""

from typing import NamedTuple

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.progress import track
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.data.dataset import Notes, Sample
from eigenslide.training.evaluation.score_files import score_sheet
from eigenslide.training.evaluation.scores import Metrics, Scores, by_hospital, with_intervals
from eigenslide.training.evaluation.shortcuts import draw_count, shortcuts
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.settings import ScoringSettings
from eigenslide.training.tasks.metrics import Calls
from eigenslide.training.tuning.results import Sheet

# Stricter than in training, where a false alarm costs little. Here it changes the headline.
SIZE_TEST_LEVEL = 0.01


class HeldOut(NamedTuple):
    scores: Scores
    whole_bags: Sheet
    """Each patient's score on all its tiles, as `predict` gives it."""
    judged: Sheet
    """The scores behind the metrics: the same, or those of size-matched sub-bags."""
    calls: Calls
    """Those again, as arrays."""


def score_held_out(
    model: TrainedModel,
    features: FeatureSet,
    sample: Sample,
    settings: ScoringSettings,
    notes: Notes,
) -> HeldOut:
    predictive = sample.size_predicts_label(level=SIZE_TEST_LEVEL)
    matched = settings.bag_size == "match" or (predictive and settings.bag_size == "auto")
    if predictive:
        notes.add(
            "bag size predicts the label among the held-out patients, so "
            + (
                "they are judged on sub-bags of matched sizes; all_tiles has their whole bags"
                if matched
                else "their scores on whole bags may owe something to it (see --bag-size)"
            )
        )
    whole, drawn = _own_probabilities(model, features, sample, matched=matched, seed=settings.seed)
    patients, decision = sample.patients(), model.spec.decision
    on_all_tiles = decision.apply(whole, patients)
    final, image = decision.apply(drawn, patients) if matched else on_all_tiles

    sampling = {"bootstraps": settings.bootstraps, "seed": settings.seed}
    overall: Metrics = with_intervals(final, patients, **sampling)
    scores = Scores(
        **dict(overall),
        method="held-out patients",
        without_prior=with_intervals(image, patients, **sampling) if model.prior else None,
        hospitals=by_hospital(final, patients, **sampling),
        shortcuts=shortcuts(patients, sample.sizes, model.prior, len(model.classes)),
        bag_sizes_matched=matched,
        all_tiles=with_intervals(on_all_tiles[0], patients, **sampling) if matched else None,
    )
    return HeldOut(
        scores, score_sheet(sample, *on_all_tiles), score_sheet(sample, final, image), final
    )


def _own_probabilities(
    model: TrainedModel, features: FeatureSet, sample: Sample, *, matched: bool, seed: int
) -> tuple[Array, Array]:
    """For whole bags, (patients, 1, classes), and for sub-bags, (patients, draws, classes)."""
    sources = sample.sources(matched_within=[np.ones(len(sample), bool)] * matched, seed=seed)
    whole = np.empty((len(sample), 1, len(model.classes)))
    drawn = np.empty((len(sample), draw_count(len(sample)), len(model.classes)))
    with track("Scoring", total=len(sample), unit="patients") as meter:
        for row, source in enumerate(sources):
            tiles = features.bag_of_slides(source.slide_ids).features
            whole[row] = drawn[row] = model.own_probabilities(tiles)
            if source.draws:
                drawn[row] = [model.own_probabilities(bag) for bag in source.bags(tiles)]
            meter.advance()
    return whole, drawn
