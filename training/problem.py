"""Turning the options of `tune` into a search, and refusing bad input before any compute."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.recipe import Recipe
from eigenslide.store.workspace import Workspace
from eigenslide.training.aggregators import registry
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import NO_FOLD
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.configuration import Configuration
from eigenslide.training.decision_rule import decision_rule
from eigenslide.training.evaluation.decision import DecisionRule
from eigenslide.training.folds import assign_folds, set_test_aside
from eigenslide.training.learned_folds import recalled_folds, without_val_split
from eigenslide.training.registry import check_name
from eigenslide.training.sample import Notes, Sample
from eigenslide.training.search.fits import Job
from eigenslide.training.search.plans import Grid, Halving, Plan
from eigenslide.training.search.space import configurations
from eigenslide.training.search.summaries import Source
from eigenslide.training.settings import TuneSettings
from eigenslide.training.slides_as_patients import checked_sample

SIZE_TEST_LEVEL = 0.05
STEADY_BAG_TILES = 32


@dataclass(frozen=True)
class Problem:
    seen: Sample
    """The patients that the search may see: all but the test split."""
    test: Sample
    job: Job
    plan: Plan
    rule: DecisionRule
    notes: Notes
    settings: TuneSettings


def pose(settings: TuneSettings) -> Problem:
    check_name(settings.model)
    cohort, notes = read_cohort(settings.labels, settings), Notes()
    features = FeatureStore(Workspace.of(settings).store_uri).open(settings.features).as_it_is_now()
    seen, test = set_test_aside(checked_sample(cohort, features, settings, notes))
    if learned := features.recipe.folds:
        notes.add(f"the folds are the {learned.count} that these features were trained in")
        seen = without_val_split(seen, notes)
        folds = recalled_folds(
            seen, test, features.recipe, notes, by_hospital=settings.hospital_folds
        )
    else:
        folds = assign_folds(
            seen,
            notes,
            count=settings.folds,
            by_hospital=settings.hospital_folds,
            seed=settings.seed,
        )
    n_classes = len(cohort.classes)
    searched = configurations(settings.aggregator, settings.set, features.recipe, n_classes)
    if _is_fixed_protocol(settings, features.recipe, searched, seen):
        settings = replace(settings, bag_size="keep")
    job = Job(
        features=features,
        sources=_sources(seen, folds, settings, notes),
        labels=seen.cohort.labels,
        folds=folds,
        n_classes=n_classes,
        configurations=searched,
        seed=settings.seed,
    )
    plan = Grid(job) if settings.search == "grid" else Halving(job, trials=settings.trials)
    return Problem(seen, test, job, plan, decision_rule(settings, seen.cohort), notes, settings)


def _is_fixed_protocol(
    settings: TuneSettings, recipe: Recipe, searched: Sequence[Configuration], seen: Sample
) -> bool:
    """Whether bag size has no way in, so that a published protocol can keep its whole bags.

    Nothing is selected, the threshold is given, and the model sees only shares of tile
    probabilities, which are as steady in a large bag as in a very large one.
    """
    labels = seen.cohort.labels
    return (
        settings.bag_size == "auto"
        and settings.threshold is not None
        and recipe.holds == "probabilities"
        and len(searched) == 1
        and searched[0].aggregator in registry.DEFAULT_FOR_PROBABILITIES
        and all(np.median(seen.sizes[labels == c]) >= STEADY_BAG_TILES for c in np.unique(labels))
    )


def _sources(seen: Sample, folds: Array, settings: TuneSettings, notes: Notes) -> list[Source]:
    """Whole bags, or where their sizes give the label away, sub-bags whose sizes don't."""
    parts = [part for part in (folds == NO_FOLD, folds != NO_FOLD) if part.any()]
    predictive = any(seen.take(part).size_predicts_label(level=SIZE_TEST_LEVEL) for part in parts)
    matched = settings.bag_size == "match" or (predictive and settings.bag_size == "auto")
    if predictive:
        notes.add(
            "bag size predicts the label, so "
            + (
                "models are trained and compared on sub-bags whose sizes are alike in every class"
                if matched
                else "compare the winner with bag size alone: bags are kept whole (see --bag-size)"
            )
        )
    return seen.sources(matched_within=parts if matched else (), seed=settings.seed)
