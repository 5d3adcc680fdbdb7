"""Dividing patients into a test split and folds, and refusing divisions that leak or starve."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import loose_id
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import SlideRecord
from eigenslide.store.recipe import Folds, Recipe
from eigenslide.training.data.cohort import NO_FOLD, Cohort
from eigenslide.training.data.dataset import Notes, Sample, checked_sample
from eigenslide.training.finetuning.settings import FoldSettings
from eigenslide.training.model.trained import fingerprint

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


def divide(
    cohort: Cohort, slides: FeatureSet | Sequence[SlideRecord], settings: FoldSettings, notes: Notes
) -> tuple[Sample, Array]:
    """The patients outside the test split, and the fold of each."""
    seen, _ = set_test_aside(checked_sample(cohort, slides, settings, notes))
    seen = without_val_split(seen, notes)
    return seen, assign_folds(
        seen, notes, count=settings.folds, by_hospital=settings.hospital_folds, seed=settings.seed
    )


def set_aside(labels: Array, eligible: Array, *, share: float, seed: int) -> Array:
    """A share of each class's eligible patients, as a mask. Nobody, if a class has one alone."""
    rng, chosen = np.random.default_rng(seed), np.zeros(len(labels), bool)
    members = [np.flatnonzero(eligible & (labels == c)) for c in np.unique(labels)]
    if share and min(map(len, members)) > 1:
        for rows in members:
            chosen[rng.permutation(rows)[: max(1, int(share * len(rows)))]] = True
    return chosen
