"""Turning the options of `tune` into a search, and refusing bad input before any compute."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Workspace
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.recipe import Recipe
from eigenslide.training.aggregators import registry
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.cohorts.spellings import number_in, value_key
from eigenslide.training.data.bags import Source
from eigenslide.training.data.cohort import NO_FOLD, Cohort, read_cohort
from eigenslide.training.data.dataset import Notes, Sample, checked_sample
from eigenslide.training.data.splits import (
    assign_folds,
    recalled_folds,
    set_test_aside,
    without_val_split,
)
from eigenslide.training.registry.models import check_name
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.decision import DecisionRule
from eigenslide.training.tasks.priors import LEFT_FACTOR, Prior, Trend
from eigenslide.training.tuning.fits import Job
from eigenslide.training.tuning.space import configurations
from eigenslide.training.tuning.strategies import Grid, Halving, Plan

MOST_PRIOR_VALUES = 200
MAX_NUMBERED_CATEGORIES = 10

SIZE_TEST_LEVEL = 0.05
STEADY_BAG_TILES = 32


def decision_rule(settings: TuneSettings, cohort: Cohort) -> DecisionRule:
    fixed = [settings.threshold is not None, settings.sensitivity is not None]
    if all(fixed):
        raise InputError("--threshold and --sensitivity both set the operating point; pass one")
    if any(fixed) and len(cohort.classes) > 2:
        raise InputError(
            f"a threshold needs two classes, but there are {some_of(cohort.classes)}; "
            "pass --positive and --negative"
        )
    return DecisionRule(_priors(settings, cohort), settings.threshold, settings.sensitivity)


def _priors(settings: TuneSettings, cohort: Cohort) -> tuple[Prior | None, ...]:
    column, sides = settings.side_column or settings.prior_column, bool(settings.side_column)
    if column is None:
        if settings.factor or set(settings.prior) - {"none"}:
            raise InputError("a prior needs a column; pass --side-column or --prior-column")
        return (None,)
    values = sorted({value for value in cohort.clinical or () if value})
    numeric = not settings.factor and _are_numbers(values, column)
    if len(values) > MOST_PRIOR_VALUES and not numeric:
        raise InputError(
            f"column {column!r} has {len(values):,} different values, and a prior takes "
            f"{MOST_PRIOR_VALUES}; add a column that groups them"
        )
    contenders = ("none", "odds", "factors")[: 3 if sides and len(cohort.classes) == 2 else 2]
    kinds = settings.prior or (("factors",) if settings.factor else contenders)
    if settings.factor and "factors" not in kinds:
        raise InputError("--factor has no effect without --prior factors; drop one of them")
    priors: list[Prior | None] = []
    for kind in dict.fromkeys(kinds):
        if kind == "factors":
            priors += _factor_priors(settings, column, values, len(cohort.classes))
        elif kind == "odds":
            trend = Trend() if numeric else None
            priors.append(Prior(kind="odds", column=column, sides=sides, trend=trend))
        else:
            priors.append(None)
    return tuple(priors)


def _are_numbers(values: list[str], column: str) -> bool:
    """A few different numbers, such as stages, are categories."""
    words = [value for value in values if number_in(value) is None]
    numeric = len(values) - len(words) > max(MAX_NUMBERED_CATEGORIES, len(words))
    if numeric and words:
        raise InputError(
            f"column {column!r} holds numbers, but also {some_of(words)}; correct or empty those"
        )
    return numeric


def _factor_priors(
    settings: TuneSettings, column: str, values: list[str], n_classes: int
) -> list[Prior]:
    if n_classes > 2:
        raise InputError("factors multiply a positive class's probability; pass --prior odds")
    spelling = {value_key(v): v for v in (("left", "right") if settings.side_column else values)}
    if unknown := [value for value in settings.factor if value_key(value) not in spelling]:
        raise InputError(
            f"--factor names {some_of(unknown)}, but column {column!r} has "
            f"{some_of(spelling.values(), most=12)}"
        )
    given = {spelling[value_key(value)]: factor for value, factor in settings.factor.items()}
    if settings.side_column:
        return [
            Prior.of_factors(
                column, {"left": LEFT_FACTOR, "right": beta} | given, sides=True, otherwise=beta
            )
            for beta in settings.beta
        ]
    if not given:
        raise InputError(f"--prior factors needs --factor VALUE=FACTOR for values of {column!r}")
    return [Prior.of_factors(column, dict.fromkeys(values, 1.0) | given, sides=False, otherwise=1)]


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
