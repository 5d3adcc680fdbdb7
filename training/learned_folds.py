"""The folds that an encoder or probe was trained in, which every later search must keep to."""

from dataclasses import replace

import numpy as np

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import loose_id
from eigenslide.store.recipe import Folds, Recipe
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.folds import assign_folds, groups_of, leaves_hospitals_out
from eigenslide.training.model import fingerprint
from eigenslide.training.sample import Notes, Sample


def without_val_split(sample: Sample, notes: Notes) -> Sample:
    if sample.in_split("val").any():
        notes.add("the val split joins the training patients, who all need an out-of-fold score")
    return replace(sample, cohort=replace(sample.cohort, splits=None))


def remember(sample: Sample, folds: Array) -> Folds:
    pairs = list(zip(sample.cohort.patient_ids, folds.tolist(), strict=True))
    return Folds(
        count=int(folds.max()) + 1,
        classes=sample.cohort.classes,
        patients={fingerprint(loose_id(patient)): fold for patient, fold in pairs},
        slides={
            fingerprint(c): f for patient, f in pairs for c in sorted(sample.contents(patient))
        },
    )


def recalled_folds(
    seen: Sample, test: Sample, recipe: Recipe, notes: Notes, *, by_hospital: bool | None
) -> Array:
    """Each patient's fold: the one whose network never saw them. Others even the folds out."""
    learned = recipe.folds
    assert learned is not None
    if known := [p for p in test.cohort.patient_ids if _held_out_in(test, p, learned)]:
        raise InputError(
            f"these features come from networks that trained on {len(known):,} patients of the "
            f"test split, or on their slides: {some_of(known)}; mark them as train, or run "
            "finetune or probe again with this --split-column"
        )
    _refuse_other_class_order(seen, recipe, learned)
    together = _were_by_hospital(seen, learned) if by_hospital is None else by_hospital
    together &= len(set(seen.cohort.hospitals or ())) != 1
    groups, labels = groups_of(seen, by_hospital=together), seen.cohort.labels
    settled = _folds_of_groups(seen, groups, learned)
    folds = np.array([settled.get(group, -1) for group in groups.tolist()])
    if seen.cohort.folds is not None:
        given = np.unique(seen.cohort.folds, return_inverse=True)[1]
        if given.max() >= learned.count or ((folds >= 0) & (folds != given)).any():
            raise InputError(
                "the table's folds are not those that these features were trained in, so a "
                "network would score its own training patients; leave out --fold-column"
            )
        folds = given
    for row in np.flatnonzero(folds < 0):
        if folds[row] < 0:
            alike = folds[(folds >= 0) & (labels == labels[row])]
            folds[groups == groups[row]] = np.bincount(alike, minlength=learned.count).argmin()
    if len(np.unique(folds)) < learned.count:
        raise InputError(
            f"these features were trained in {learned.count} folds, but the table's patients fill "
            f"only {len(np.unique(folds))}; use the table that they were trained with"
        )
    fixed = replace(seen, cohort=replace(seen.cohort, folds=folds))
    return assign_folds(fixed, notes, count=learned.count, by_hospital=by_hospital, seed=0)


def _were_by_hospital(sample: Sample, learned: Folds) -> bool:
    folds = [min(_held_out_in(sample, p, learned), default=-1) for p in sample.cohort.patient_ids]
    known = np.array(folds) >= 0
    return leaves_hospitals_out(sample.take(known), np.array(folds)[known])


def _held_out_in(sample: Sample, patient: str, learned: Folds) -> set[int]:
    ids = {patient, *(record.patient_id for record in sample.slides[patient])}
    by_id = [learned.patients.get(fingerprint(loose_id(each))) for each in ids]
    by_content = [learned.slides.get(fingerprint(each)) for each in sample.contents(patient)]
    return {fold for fold in by_id + by_content if fold is not None}


def _folds_of_groups(sample: Sample, groups: Array, learned: Folds) -> dict[int, int]:
    first: dict[int, tuple[int, str]] = {}
    for patient, group in zip(sample.cohort.patient_ids, groups.tolist(), strict=True):
        for fold in _held_out_in(sample, patient, learned):
            other_fold, other = first.setdefault(group, (fold, patient))
            if other_fold != fold:
                raise InputError(
                    f"every network behind these features trained on some id or slide of "
                    f"{some_of(dict.fromkeys([other, patient]))}, which must stay in one fold; "
                    "run finetune or probe again with today's patients and --hospital-folds setting"
                )
    return {group: fold for group, (fold, _) in first.items()}


def _refuse_other_class_order(sample: Sample, recipe: Recipe, learned: Folds) -> None:
    classes = sample.cohort.classes
    moved = any(c in classes[:i] + classes[i + 1 :] for i, c in enumerate(learned.classes))
    if recipe.holds == "probabilities" and moved:
        raise InputError(
            f"these tile probabilities are of the classes {some_of(learned.classes)}, in that "
            f"order, but the table is read as {some_of(classes)}; pass the same --positive"
        )
