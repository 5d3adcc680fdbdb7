"""Dividing patients into a test split and folds, and refusing divisions that leak or starve."""

import warnings

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from eigenslide.store.errors import InputError, some_of
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import NO_FOLD
from eigenslide.training.sample import Sample

LEAST_OF_A_CLASS = 2


def set_test_aside(sample: Sample) -> tuple[Sample, Sample]:
    """The patients that the search may see, and the test split, which may be empty."""
    tested = sample.in_split("test")
    _refuse_parted_copies(sample, tested, "the training patients and the test split")
    if tested.all():
        raise InputError("every patient is in the test split; mark some as train")
    return sample.take(~tested), sample.take(tested)


def assign_folds(sample: Sample, *, count: int, by_hospital: bool, seed: int) -> Array:
    """Each patient's fold. With a val split there is one fold, and the rest have `NO_FOLD`."""
    if sample.cohort.folds is not None:
        folds = np.unique(sample.cohort.folds, return_inverse=True)[1]
    elif sample.in_split("val").any():
        folds = np.where(sample.in_split("val"), 0, NO_FOLD)
    else:
        folds = _stratified(sample, count, by_hospital, seed)
    _refuse_parted_copies(sample, folds, "different folds")
    if by_hospital:
        _refuse_parted_hospitals(sample, folds)
    _refuse_starved(sample, folds)
    return folds


def _stratified(sample: Sample, count: int, by_hospital: bool, seed: int) -> Array:
    labels = sample.cohort.labels
    if min(sample.cohort.class_counts().values()) < count:
        raise InputError(
            f"{count} folds need at least {count} training patients of each class, but there are "
            f"{_counts(sample)}; add patients, or lower --folds"
        )
    groups = groups_of(sample, by_hospital)
    if groups.max() + 1 < count:
        raise InputError(
            f"{count} folds need {count} separate groups of patients, but hospitals and shared "
            f"slides leave {groups.max() + 1}; lower --folds"
        )
    kind = StratifiedKFold if groups.max() + 1 == len(sample) else StratifiedGroupKFold
    folds = np.empty(len(sample), int)
    with warnings.catch_warnings(action="ignore"):
        splits = kind(count, shuffle=True, random_state=seed).split(labels, labels, groups)
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    return np.unique(folds, return_inverse=True)[1]


def groups_of(sample: Sample, by_hospital: bool) -> Array:
    """Number the sets of patients that must stay together."""
    row_of = {patient: row for row, patient in enumerate(sample.cohort.patient_ids)}
    ties = [(row, row) for row in row_of.values()]
    ties += [(row_of[group[0]], row_of[p]) for group in sample.copies for p in group if p in row_of]
    if by_hospital:
        first: dict[str, int] = {}
        ties += [(first.setdefault(name, row), row) for row, name in enumerate(_hospitals(sample))]
    graph = coo_array((np.ones(len(ties)), np.transpose(ties)), shape=(len(sample),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1])


def _hospitals(sample: Sample) -> tuple[str, ...]:
    if sample.cohort.hospitals is None:
        raise InputError("--hospital-folds needs each patient's hospital; pass --hospital-column")
    return sample.cohort.hospitals


def _refuse_parted_copies(sample: Sample, parts: Array, between: str) -> None:
    part_of = dict(zip(sample.cohort.patient_ids, parts.tolist(), strict=True))
    for group in sample.copies:
        if len({part_of[patient] for patient in group if patient in part_of}) > 1:
            raise InputError(
                f"patients {some_of(group)} share a slide's content but lie in {between}, so a "
                "model would be scored on a slide that it learned from; keep them together, or "
                "remove the copy"
            )


def _refuse_parted_hospitals(sample: Sample, folds: Array) -> None:
    fold_of: dict[str, int] = {}
    for hospital, fold in zip(_hospitals(sample), folds.tolist(), strict=True):
        if fold_of.setdefault(hospital, fold) != fold:
            raise InputError(
                f"the table's own folds divide hospital {hospital!r}; correct them, or omit "
                "--hospital-folds"
            )


def _refuse_starved(sample: Sample, folds: Array) -> None:
    """Every fit must learn every class, and every class must meet another within some fold."""
    n_classes = len(sample.cohort.classes)
    totals, judged = np.bincount(sample.cohort.labels, minlength=n_classes), np.zeros(n_classes)
    for fold in range(folds.max() + 1):
        held_out = np.bincount(sample.cohort.labels[folds == fold], minlength=n_classes)
        if (totals - held_out).min() < 1:
            raise InputError(
                f"holding out {_counts(sample.take(folds == fold))} leaves "
                f"{_counts(sample.take(folds != fold))} to train on; every class needs patients "
                "outside each fold"
            )
        judged += held_out * (held_out < held_out.sum())
    if judged.min() < LEAST_OF_A_CLASS:
        raise InputError(
            f"validation needs at least {LEAST_OF_A_CLASS} patients of each class in folds that "
            f"also hold another class, but has {_counts(sample.take(folds != NO_FOLD))} in "
            f"{folds.max() + 1}; use fewer, mixed folds"
        )


def _counts(sample: Sample) -> str:
    return ", ".join(f"{count:,} {name!r}" for name, count in sample.cohort.class_counts().items())
