"""Scoring a registered model on an external cohort."""

from dataclasses import replace

import numpy as np

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Workspace, verb
from eigenslide.core.tables import read_table, write_csv
from eigenslide.store.feature_store import FeatureStore
from eigenslide.training.cohorts.spellings import value_key
from eigenslide.training.data.cohort import Cohort, read_cohort
from eigenslide.training.data.dataset import Notes, Sample, checked_sample
from eigenslide.training.model.held_out import HeldOut, score_held_out
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.registry.models import load_model
from eigenslide.training.settings import EvaluateSettings
from eigenslide.training.tuning.results import Evaluation


@verb(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Evaluation:
    """Score a registered model on labelled patients that it never saw."""
    model, notes = load_model(settings.model, Workspace.of(settings)), Notes()
    sample, held_out = score_cohort(model, settings, notes)
    if settings.out:
        write_csv(settings.out, *held_out.whole_bags)
    return Evaluation(
        **dict(held_out.scores),
        model=model.name,
        version=model.version,
        threshold=model.threshold,
        classes=sample.cohort.class_counts(),
        excluded=dict(sample.cohort.excluded),
        notes=notes,
    )


def score_cohort(
    model: TrainedModel, settings: EvaluateSettings, notes: Notes
) -> tuple[Sample, HeldOut]:
    features = FeatureStore.of(settings).open(settings.features)
    model.check_recipe(features.recipe, features=features.name)
    cohort = read_cohort(settings.labels, _with_prior_column(settings, model, notes))
    settings = replace(settings, slide_type=settings.slide_type or model.spec.slide_type)
    sample = checked_sample(_in_terms_of(model, cohort, settings, notes), features, settings, notes)
    if settings.split_column:
        sample = sample.take(sample.in_split("test"))
        if not len(sample):
            raise InputError(f"column {settings.split_column!r} puts nobody with tiles in test")
    _refuse_known_patients(model, sample)
    return sample, score_held_out(model, features, sample, settings, notes)


def _with_prior_column(
    settings: EvaluateSettings, model: TrainedModel, notes: Notes
) -> EvaluateSettings:
    """Read the model's own clinical column, unless the user names another."""
    column, prior = settings.side_column or settings.prior_column, model.prior
    if prior is None:
        if column:
            notes.add(f"the model has no prior, so column {column!r} isn't used")
        return replace(settings, side_column=None, prior_column=None)
    if column is None:
        table = read_table(settings.labels, wanted=[settings.target], sheet=settings.sheet)
        column = table.find(prior.column)
    if column is None:
        notes.add(f"the table has no column {prior.column!r}, so the prior knows nobody's value")
    if prior.sides:
        return replace(settings, side_column=column, prior_column=None)
    return replace(settings, side_column=None, prior_column=column)


def _in_terms_of(
    model: TrainedModel, cohort: Cohort, settings: EvaluateSettings, notes: Notes
) -> Cohort:
    """The cohort with the model's classes and the prior's spellings."""
    known = {value_key(name): place for place, name in enumerate(model.classes)}
    places = [known.get(value_key(name)) for name in cohort.classes]
    both_binary = len(places) == len(known) == 2
    if both_binary and (settings.positive or settings.negative):
        if places[0] == 1 or places[1] == 0:
            raise InputError(f"the model's positive class is {model.classes[1]!r}; keep it so")
        places = [0, 1]
    elif None in places:
        raise InputError(
            f"the model's classes are {some_of(model.classes)}, but the table has "
            f"{some_of(cohort.classes)}; say which is which with --positive or --relabel"
        )
    spelling = {value: model.prior_value(value) for value in set(cohort.clinical or ())}
    if unknown := sorted(value for value, found in spelling.items() if value and not found):
        notes.add(f"the prior never saw {some_of(unknown)}, which count as missing")
    return replace(
        cohort,
        labels=np.array(places)[cohort.labels],
        classes=model.classes,
        clinical=cohort.clinical and tuple(spelling[value] for value in cohort.clinical),
        notes=tuple(note for note in cohort.notes if "is the positive class" not in note),
    )


def _refuse_known_patients(model: TrainedModel, sample: Sample) -> None:
    ids = sample.cohort.patient_ids
    if known := [patient for patient in ids if model.knows_patient(patient)]:
        raise InputError(
            f"model {model.name!r} was trained on {len(known):,} of these patients: "
            f"{some_of(known)}; leave them out of the table, or pass --split-column. If they are "
            "other people with the same ids, give them new ids"
        )
    if copied := [p for p in ids if any(map(model.knows_slide, sample.contents(p)))]:
        raise InputError(
            f"model {model.name!r} was trained on slides of {some_of(copied)}, under other ids; "
            "leave these patients out of the table"
        )
