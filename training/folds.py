"""Dividing patients into a test split and folds, and refusing divisions that leak or starve."""

import warnings

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from eigenslide.store.errors import InputError, some_of
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import NO_FOLD
from eigenslide.training.sample import Notes, Sample

LEAST_OF_A_CLASS = 2


def set_test_aside(sample: Sample) -> tuple[Sample, Sample]:
    """The patients that the search may see, and the test split, which may be empty."""
    tested = sample.in_split("test")
    _refuse_parted_copies(sample, tested, "the training patients and the test split")
    if tested.all():
        raise InputError("every patient is in the test split; mark some as train")
    return sample.take(~tested), sample.take(tested)


def assign_folds(
    sample: Sample, notes: Notes, *, count: int, by_hospital: bool | None, seed: int
) -> Array:
    """Each patient's fold. With a val split there is one fold, and the rest have `NO_FOLD`.

    With `by_hospital` None, folds go by hospital if hospitals are known and the table has none.
    """
    hospitals = set(_hospitals(sample) if by_hospital else sample.cohort.hospitals or ())
    if len(hospitals) == 1:
        notes.add(
            f"all patients are from {some_of(hospitals)}: the estimate is for that hospital alone"
        )
    if sample.cohort.folds is not None:
        folds = np.unique(sample.cohort.folds, return_inverse=True)[1]
    elif sample.in_split("val").any():
        folds = np.where(sample.in_split("val"), 0, NO_FOLD)
    elif len(hospitals) > 1 and by_hospital is not False:
        folds = _by_hospital(sample, count, seed, notes)
    else:
        folds = _stratified(sample, groups_of(sample, by_hospital=False), count, seed)
    _refuse_parted_copies(sample, folds, "different folds")
    if by_hospital and len(hospitals) > 1 and (parted := parted_hospital(sample, folds)):
        raise InputError(
            f"the table's own folds divide hospital {parted!r}; correct them, or omit "
            "--hospital-folds"
        )
    _refuse_starved(sample, folds)
    return folds


def _by_hospital(sample: Sample, count: int, seed: int, notes: Notes) -> Array:
    """As many folds as asked for, unless too few hospitals send some class to fill them."""
    labels, groups = sample.cohort.labels, groups_of(sample, by_hospital=True)
    for place, name in enumerate(sample.cohort.classes):
        if len(set(groups[labels == place])) == 1:
            senders = sorted(set(np.array(_hospitals(sample))[labels == place].tolist()))
            tied = ", which share slides" if len(senders) > 1 else ""
            raise InputError(
                f"every {name!r} patient comes from hospital {some_of(senders)}{tied}, so a model "
                "could learn the hospital in place of the class, and no other hospital could show "
                "it. Add such patients from elsewhere; --no-hospital-folds gives an estimate that "
                "holds for these hospitals alone"
            )
    hospitals = groups.max() + 1
    # Patients are ranked within their fold, so a fold of one class is wasted.
    divisions = []
    for fewer in range(min(count, hospitals), 1, -1):
        folds = groups if fewer == hospitals else _stratified(sample, groups, fewer, seed)
        mixed = [fold for fold in np.unique(folds) if np.ptp(labels[folds == fold])]
        divisions.append((np.isin(folds, mixed).sum(), folds))
        if len(mixed) == fewer or (fewer == hospitals <= count and len(mixed) > 1):
            break
    else:
        folds = max(divisions, key=lambda division: division[0])[1]
    made = folds.max() + 1
    how = "one at a time" if made == hospitals else f"in {made} folds"
    why = ", as more would not each hold two classes" if made < min(count, hospitals) else ""
    notes.add(f"the {len(set(_hospitals(sample))):,} hospitals are left out {how}{why}")
    return folds


def _stratified(sample: Sample, groups: Array, count: int, seed: int) -> Array:
    labels = sample.cohort.labels
    if min(sample.cohort.class_counts().values()) < count:
        raise InputError(
            f"{count} folds need at least {count} training patients of each class, but there are "
            f"{_counts(sample)}; add patients, or lower --folds"
        )
    if groups.max() + 1 < count:
        raise InputError(
            f"{count} folds need {count} separate groups of patients, but shared slides leave "
            f"{groups.max() + 1}; lower --folds"
        )
    kind = StratifiedKFold if groups.max() + 1 == len(sample) else StratifiedGroupKFold
    folds = np.empty(len(sample), int)
    with warnings.catch_warnings(action="ignore"):
        splits = kind(count, shuffle=True, random_state=seed).split(labels, labels, groups)
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    return np.unique(folds, return_inverse=True)[1]


def groups_of(sample: Sample, *, by_hospital: bool) -> Array:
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


def parted_hospital(sample: Sample, folds: Array) -> str | None:
    """A hospital that has patients in several folds, if there is one."""
    fold_of: dict[str, int] = {}
    pairs = zip(_hospitals(sample), folds.tolist(), strict=True)
    return next((name for name, fold in pairs if fold_of.setdefault(name, fold) != fold), None)


def leaves_hospitals_out(sample: Sample, folds: Array) -> bool:
    return sample.cohort.hospitals is not None and parted_hospital(sample, folds) is None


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
