"""Turning the options of `tune` into a search, and refusing bad input before any compute."""

from dataclasses import dataclass

from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.workspace import Workspace
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import NO_FOLD
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.decision_rule import decision_rule
from eigenslide.training.evaluation.decision import DecisionRule
from eigenslide.training.folds import assign_folds, set_test_aside
from eigenslide.training.registry import check_name
from eigenslide.training.sample import Notes, Sample, sample_of
from eigenslide.training.search.fits import Job
from eigenslide.training.search.plans import Grid, Halving, Plan
from eigenslide.training.search.space import configurations
from eigenslide.training.search.summaries import Source
from eigenslide.training.settings import TuneSettings

SIZE_TEST_LEVEL = 0.05


@dataclass(frozen=True)
class Problem:
    seen: Sample
    """The patients that the search may see: all but the test split."""
    test: Sample
    job: Job
    plan: Plan
    rule: DecisionRule
    notes: Notes


def pose(settings: TuneSettings) -> Problem:
    check_name(settings.model)
    cohort, notes = read_cohort(settings.labels, settings), Notes()
    features = FeatureStore(Workspace.of(settings).store_uri).open(settings.features).pin()
    seen, test = set_test_aside(sample_of(cohort, features.slides(), notes))
    folds = assign_folds(
        seen, count=settings.folds, by_hospital=settings.hospital_folds, seed=settings.seed
    )
    n_classes = len(cohort.classes)
    job = Job(
        features=features,
        sources=_sources(seen, folds, settings, notes),
        labels=seen.cohort.labels,
        folds=folds,
        n_classes=n_classes,
        configurations=configurations(
            settings.aggregator, settings.set, features.recipe, n_classes
        ),
        seed=settings.seed,
    )
    plan = Grid(job) if settings.search == "grid" else Halving(job, trials=settings.trials)
    return Problem(seen, test, job, plan, decision_rule(settings, seen.cohort), notes)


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
                else "with --bag-size keep the winner may have learned it, and cv may not hold"
            )
        )
    return seen.sources(matched_within=parts if matched else (), seed=settings.seed)
