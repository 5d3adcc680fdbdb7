"""Scoring a finished model on labelled patients that had no say in it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.progress import track
from eigenslide.core.table_files import name_key
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.cohorts.tables import read_tables
from eigenslide.training.data.bags import BagRef
from eigenslide.training.data.cohort import Cohort, read_cohort
from eigenslide.training.data.dataset import Dataset, Notes, checked_dataset
from eigenslide.training.evaluation.scores import Bootstrap, Scores, with_parts
from eigenslide.training.evaluation.shortcuts import draw_count, shortcuts
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.settings import BagSize, ScoringSettings
from eigenslide.training.tasks.predictions import Predictions

# Stricter than in training, where a false alarm costs little. Here it changes the headline.
SIZE_TEST_LEVEL = 0.01


class HeldOut(NamedTuple):
    dataset: Dataset
    scores: Scores
    whole_bags: Predictions
    """On all of each patient's tiles, as `predict` gives them."""
    judged: Predictions
    """Those behind the metrics: the same, or those of size-matched sub-bags."""
    fold_scores: Array
    """What each fold's model gave for those, (patients, draws, folds, scores)."""


def score_held_out(
    model: TrainedModel,
    features: FeatureSet,
    dataset: Dataset,
    notes: Notes,
    *,
    bag_size: BagSize,
    bootstrap: Bootstrap,
) -> HeldOut:
    bags, predictive, matched = dataset.match_sizes(
        bag_size, level=SIZE_TEST_LEVEL, seed=bootstrap.seed
    )
    if predictive:
        notes.add(
            "bag size predicts the label among the held-out patients, so "
            + (
                "they are judged on sub-bags of matched sizes; all_tiles has their whole bags"
                if matched
                else "their scores on whole bags may owe something to it (see --bag-size)"
            )
        )
    task, patients = model.task, dataset.patients(covariates=model.covariates)
    by_fold = _fold_scores(model, features, bags, draws=draw_count(len(bags)) if matched else 1)
    whole, judged = (model.spec.decision.apply(each.mean(axis=2), patients) for each in by_fold)
    alone = judged.covariates_only
    gain = bootstrap.difference(task, judged, alone, task.main_metric()) if alone else None
    scores = Scores(
        **with_parts([bootstrap.metrics(task, part) for part in judged.parts()], gain),
        method="held-out patients",
        hospitals=bootstrap.by_hospital(task, judged),
        shortcuts=shortcuts(task, patients, dataset.sizes, model.prior),
        bag_sizes_matched=matched,
        all_tiles=bootstrap.metrics(task, whole) if matched else None,
    )
    return HeldOut(dataset, scores, whole, judged, by_fold[1])


def _fold_scores(
    model: TrainedModel, features: FeatureSet, bags: Sequence[BagRef], *, draws: int
) -> tuple[Array, Array]:
    """(patients, draws, folds, scores): of whole bags, which are one draw, and of sub-bags."""
    shape = model.spec.members, model.task.n_scores
    whole, drawn = np.empty((len(bags), 1, *shape)), np.empty((len(bags), draws, *shape))
    with track("Scoring", total=len(bags), unit="patients") as meter:
        for row, bag in enumerate(bags):
            tiles = features.bag_of_slides(bag.slide_ids).features
            whole[row] = drawn[row] = model.fold_scores(tiles)
            if bag.draws:
                drawn[row] = [model.fold_scores(each) for each in bag.sub_bags(tiles)]
            meter.advance()
    return whole, drawn


def score_cohort(
    model: TrainedModel, feature_set: str, settings: ScoringSettings, notes: Notes
) -> HeldOut:
    """On a table's patients, none of whom the model may have learned from."""
    features = FeatureStore.of(settings).open(feature_set)
    model.check_recipe(features.recipe, features=features.name)
    if settings.task not in (None, model.task.name):
        raise InputError(f"the model's task is {model.task.name}; leave out --task")
    settings = replace(
        _with_prior_column(settings, model, notes),
        task=model.task.name,
        event_column=settings.event_column or _event_column(settings, model),
        covariate=_covariate_columns(settings, model),
        slide_type=settings.slide_type or model.spec.slide_type,
    )
    cohort = _in_terms_of(model, read_cohort(settings.labels, settings), settings, notes)
    dataset = checked_dataset(cohort, features, settings, notes)
    if settings.split_column:
        dataset = dataset.take(dataset.in_split("test"))
        if not len(dataset):
            raise InputError(f"column {settings.split_column!r} puts nobody with tiles in test")
    _refuse_known_patients(model, dataset)
    bootstrap = Bootstrap(settings.bootstraps, settings.seed)
    return score_held_out(
        model, features, dataset, notes, bag_size=settings.bag_size, bootstrap=bootstrap
    )


def _in_terms_of(
    model: TrainedModel, cohort: Cohort, settings: LabelSettings, notes: Notes
) -> Cohort:
    """The cohort with the model's task and the prior's spellings."""
    targets = model.task.adopt(cohort.task, cohort.targets, settings)
    spelling = {value: model.prior_value(value) for value in set(cohort.clinical or ())}
    if unknown := sorted(value for value, found in spelling.items() if value and not found):
        notes.add(f"the prior never saw {some_of(unknown)}, which count as missing")
    covariates = {}
    for covariate, values in zip(model.covariates, cohort.covariates.values(), strict=True):
        covariates[covariate.name] = values
        if unknown := sorted({v for v in values if v and covariate.read(v) is None}):
            notes.add(
                f"the model never saw {some_of(unknown)} in {covariate.name!r}, which count as "
                "missing"
            )
    return replace(
        cohort,
        covariates=covariates,
        task=model.task,
        targets=targets,
        clinical=cohort.clinical and tuple(spelling[value] for value in cohort.clinical),
        notes=tuple(note for note in cohort.notes if note not in cohort.task_notes),
    )


def _event_column(settings: ScoringSettings, model: TrainedModel) -> str | None:
    """The model's own, for its own times alone."""
    if model.spec.event_column and name_key(settings.target) != name_key(model.spec.target):
        raise InputError(
            f"the model's times were in {model.spec.target!r}; pass --event-column with the events "
            f"of {settings.target!r}"
        )
    return model.spec.event_column


def _covariate_columns(settings: ScoringSettings, model: TrainedModel) -> tuple[str, ...]:
    """The model's own, or as many others as the user names for them, in their order."""
    own = tuple(covariate.name for covariate in model.covariates)
    if settings.covariate and len(settings.covariate) != len(own):
        raise InputError(
            f"the model's covariates are {some_of(own) or 'none'}; name one column for each, in "
            "that order, or leave out --covariate"
        )
    same = sorted(map(name_key, settings.covariate)) in ([], sorted(map(name_key, own)))
    return own if same else settings.covariate


def _with_prior_column(
    settings: ScoringSettings, model: TrainedModel, notes: Notes
) -> ScoringSettings:
    """Read the model's own clinical column, unless the user names another."""
    column, prior = settings.side_column or settings.prior_column, model.prior
    if prior is None:
        if column:
            notes.add(f"the model has no prior, so column {column!r} isn't used")
        return replace(settings, side_column=None, prior_column=None)
    if column is None:
        tables = read_tables(settings.labels, settings, [settings.target])
        column = next(filter(None, (table.find(prior.column) for table in tables)), None)
    if column is None:
        notes.add(f"the table has no column {prior.column!r}, so the prior knows nobody's value")
    if prior.sides:
        return replace(settings, side_column=column, prior_column=None)
    return replace(settings, side_column=None, prior_column=column)


def _refuse_known_patients(model: TrainedModel, dataset: Dataset) -> None:
    ids = dataset.patient_ids
    if known := [patient for patient in ids if model.knows_patient(patient)]:
        raise InputError(
            f"model {model.name!r} was trained on {len(known):,} of these patients: "
            f"{some_of(known)}; leave them out of the table, or pass --split-column. If they are "
            "other people with the same ids, give them new ids"
        )
    if copied := [p for p in ids if any(map(model.knows_slide, dataset.contents(p)))]:
        raise InputError(
            f"model {model.name!r} was trained on slides of {some_of(copied)}, under other ids; "
            "leave these patients out of the table"
        )
