"""Dividing patients into a test split and folds, and refusing divisions that leak or starve."""

import warnings
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import fingerprint, loose_id
from eigenslide.store.recipe import Folds, Recipe
from eigenslide.training.data.cohort import NO_FOLD
from eigenslide.training.data.dataset import Dataset, Notes
from eigenslide.training.settings import FoldSettings
from eigenslide.training.tasks.metrics import in_mixed_folds

MIN_OF_A_CLASS = 2
MIN_SHARE_RANKED = 0.5


def training_folds(
    dataset: Dataset,
    settings: FoldSettings,
    notes: Notes,
    *,
    recipe: Recipe | None = None,
    val_split: bool = True,
) -> tuple[Dataset, Array, Dataset]:
    """The training patients, the fold of each, and the test split, which may be empty.

    The folds that the `recipe`'s features were trained in come before any others.
    """
    train, test = _split_off_test(dataset)
    by_hospital, learned = settings.hospital_folds, recipe and recipe.folds
    if learned:
        notes.add(f"the folds are the {learned.count} that these features were trained in")
    if learned or not val_split:
        if train.in_split("val").any():
            notes.add(
                "the val split joins the training patients, who all need an out-of-fold score"
            )
        train = replace(train, splits=None)
    if recipe and learned:
        return train, _recalled_folds(train, test, recipe, notes, by_hospital=by_hospital), test
    folds = assign_folds(
        train, notes, count=settings.folds, by_hospital=by_hospital, seed=settings.seed
    )
    return train, folds, test


def _split_off_test(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """The patients that the search may see, and the test split, which may be empty."""
    tested = dataset.in_split("test")
    _refuse_parted_copies(dataset, tested, "the training patients and the test split")
    if tested.all():
        raise InputError("every patient is in the test split; mark some as train")
    return dataset.take(~tested), dataset.take(tested)


def assign_folds(
    dataset: Dataset, notes: Notes, *, count: int, by_hospital: bool | None, seed: int
) -> Array:
    """Each patient's fold. With a val split there is one fold, and the rest have `NO_FOLD`.

    With `by_hospital` None, folds go by hospital if hospitals are known and the table has none.
    """
    hospitals = set(_hospitals(dataset) if by_hospital else dataset.hospitals or ())
    if len(hospitals) == 1:
        notes.add(
            f"all patients are from {some_of(hospitals)}: the estimate is for that hospital alone"
        )
    if dataset.folds is not None:
        folds = np.unique(dataset.folds, return_inverse=True)[1]
    elif dataset.in_split("val").any():
        folds = np.where(dataset.in_split("val"), 0, NO_FOLD)
    elif len(hospitals) > 1 and by_hospital is not False:
        folds = _by_hospital(dataset, count, seed, notes)
    else:
        folds = _stratified(dataset, groups_of(dataset, by_hospital=False), count, seed)
    _refuse_parted_copies(dataset, folds, "different folds")
    if by_hospital and len(hospitals) > 1 and (parted := parted_hospital(dataset, folds)):
        raise InputError(
            f"the table's own folds divide hospital {parted!r}; correct them, or omit "
            "--hospital-folds"
        )
    _refuse_starved(dataset, folds)
    validated = folds != NO_FOLD
    ranked = in_mixed_folds(dataset.strata.codes[validated], folds[validated])
    if not ranked.all():
        notes.add(
            f"{(~ranked).sum():,} patients lie in folds of one {dataset.strata.noun}, so the "
            f"{dataset.task.main_title()} rests on the other {ranked.sum():,}"
        )
    return folds


def _by_hospital(dataset: Dataset, count: int, seed: int, notes: Notes) -> Array:
    """As many folds as asked for, unless too few hospitals send some class to fill them."""
    labels, groups = dataset.strata.codes, groups_of(dataset, by_hospital=True)
    for place, name in enumerate(dataset.strata.names):
        if len(set(groups[labels == place])) == 1:
            senders = sorted(set(np.array(_hospitals(dataset))[labels == place].tolist()))
            tied = ", which share slides" if len(senders) > 1 else ""
            raise InputError(
                f"every {name!r} patient comes from hospital {some_of(senders)}{tied}, so a model "
                "could learn the hospital in place of the label, and no other hospital could show "
                "it. Add such patients from elsewhere; --no-hospital-folds gives an estimate that "
                "holds for these hospitals alone"
            )
    hospitals = groups.max() + 1
    # Patients are ranked within their fold, so a fold of one class is wasted.
    divisions = []
    for fewer in range(min(count, hospitals), 1, -1):
        folds = groups if fewer == hospitals else _stratified(dataset, groups, fewer, seed)
        trainable = all(dataset.strata.counts(folds != fold).all() for fold in np.unique(folds))
        ranked = in_mixed_folds(labels, folds).mean()
        divisions.append(((trainable, ranked), folds))
        if trainable and ranked >= (MIN_SHARE_RANKED if fewer == hospitals else 1):
            break
    else:
        folds = max(divisions, key=lambda division: division[0])[1]
    made = folds.max() + 1
    how = "one at a time" if made == hospitals else f"in {made} folds"
    why = ", as more would not each hold different labels" if made < min(count, hospitals) else ""
    notes.add(f"the {len(set(_hospitals(dataset))):,} hospitals are left out {how}{why}")
    return folds


def _stratified(dataset: Dataset, groups: Array, count: int, seed: int) -> Array:
    labels = dataset.strata.codes
    if dataset.strata.counts().min() < count:
        raise InputError(
            f"{count} folds need at least {count} training patients of each {dataset.strata.noun}, "
            f"but there are {_counts(dataset)}; add patients, or lower --folds"
        )
    if groups.max() + 1 < count:
        raise InputError(
            f"{count} folds need {count} separate groups of patients, but shared slides leave "
            f"{groups.max() + 1}; lower --folds"
        )
    kind = StratifiedKFold if groups.max() + 1 == len(dataset) else StratifiedGroupKFold
    folds = np.empty(len(dataset), int)
    with warnings.catch_warnings(action="ignore"):
        splits = kind(count, shuffle=True, random_state=seed).split(labels, labels, groups)
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    return np.unique(folds, return_inverse=True)[1]


def groups_of(dataset: Dataset, *, by_hospital: bool) -> Array:
    """Number the sets of patients that must stay together."""
    row_of = {patient: row for row, patient in enumerate(dataset.patient_ids)}
    ties = [(row, row) for row in row_of.values()]
    ties += [
        (row_of[group[0]], row_of[p]) for group in dataset.copies for p in group if p in row_of
    ]
    if by_hospital:
        first: dict[str, int] = {}
        ties += [(first.setdefault(name, row), row) for row, name in enumerate(_hospitals(dataset))]
    graph = coo_array((np.ones(len(ties)), np.transpose(ties)), shape=(len(dataset),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1])


def _hospitals(dataset: Dataset) -> tuple[str, ...]:
    if dataset.hospitals is None:
        raise InputError("--hospital-folds needs each patient's hospital; pass --hospital-column")
    return dataset.hospitals


def _refuse_parted_copies(dataset: Dataset, parts: Array, between: str) -> None:
    part_of = dict(zip(dataset.patient_ids, parts.tolist(), strict=True))
    for group in dataset.copies:
        if len({part_of[patient] for patient in group if patient in part_of}) > 1:
            raise InputError(
                f"patients {some_of(group)} share a slide's content but lie in {between}, so a "
                "model would be scored on a slide that it learned from; keep them together, or "
                "remove the copy"
            )


def parted_hospital(dataset: Dataset, folds: Array) -> str | None:
    """A hospital that has patients in several folds, if there is one."""
    fold_of: dict[str, int] = {}
    pairs = zip(_hospitals(dataset), folds.tolist(), strict=True)
    return next((name for name, fold in pairs if fold_of.setdefault(name, fold) != fold), None)


def leaves_hospitals_out(dataset: Dataset, folds: Array) -> bool:
    return dataset.hospitals is not None and parted_hospital(dataset, folds) is None


def _refuse_starved(dataset: Dataset, folds: Array) -> None:
    """Every fit must learn every class, and every class must meet another within some fold."""
    totals = dataset.strata.counts()
    judged = np.zeros(len(totals))
    for fold in range(folds.max() + 1):
        held_out = dataset.strata.counts(folds == fold)
        if (totals - held_out).min() < 1:
            raise InputError(
                f"holding out {_counts(dataset, folds == fold)} leaves "
                f"{_counts(dataset, folds != fold)} to train on; every {dataset.strata.noun} needs "
                "patients outside each fold"
            )
        judged += held_out * (held_out < held_out.sum())
    if judged.min() < MIN_OF_A_CLASS:
        raise InputError(
            f"validation needs at least {MIN_OF_A_CLASS} patients of each {dataset.strata.noun} in "
            f"folds that also hold another, but has {_counts(dataset, folds != NO_FOLD)} in "
            f"{folds.max() + 1}; use fewer, mixed folds"
        )


def _counts(dataset: Dataset, rows: Array | slice = slice(None)) -> str:
    pairs = zip(dataset.strata.counts(rows), dataset.strata.names, strict=True)
    return ", ".join(f"{count:,} {name!r}" for count, name in pairs)


def folds_to_store(dataset: Dataset, folds: Array) -> Folds:
    pairs = list(zip(dataset.patient_ids, folds.tolist(), strict=True))
    return Folds(
        count=int(folds.max()) + 1,
        classes=dataset.task.score_names,
        patients={fingerprint(loose_id(patient)): fold for patient, fold in pairs},
        slides={
            fingerprint(c): f for patient, f in pairs for c in sorted(dataset.contents(patient))
        },
    )


def _recalled_folds(
    train: Dataset, test: Dataset, recipe: Recipe, notes: Notes, *, by_hospital: bool | None
) -> Array:
    """Each patient's fold: the one whose network never saw them. Others even the folds out."""
    learned = recipe.folds
    assert learned is not None
    if known := [p for p in test.patient_ids if _held_out_in(test, p, learned)]:
        raise InputError(
            f"these features come from networks that trained on {len(known):,} patients of the "
            f"test split, or on their slides: {some_of(known)}; mark them as train, or run "
            "finetune or probe again with this --split-column"
        )
    _refuse_other_class_order(train, recipe, learned)
    together = _were_by_hospital(train, learned) if by_hospital is None else by_hospital
    together &= len(set(train.hospitals or ())) != 1
    groups, labels = groups_of(train, by_hospital=together), train.strata.codes
    settled = _folds_of_groups(train, groups, learned)
    folds = np.array([settled.get(group, -1) for group in groups.tolist()])
    if train.folds is not None:
        given = np.unique(train.folds, return_inverse=True)[1]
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
    fixed = replace(train, folds=folds)
    return assign_folds(fixed, notes, count=learned.count, by_hospital=by_hospital, seed=0)


def _were_by_hospital(dataset: Dataset, learned: Folds) -> bool:
    folds = [min(_held_out_in(dataset, p, learned), default=-1) for p in dataset.patient_ids]
    known = np.array(folds) >= 0
    return leaves_hospitals_out(dataset.take(known), np.array(folds)[known])


def _held_out_in(dataset: Dataset, patient: str, learned: Folds) -> set[int]:
    ids = {patient, *(record.patient_id for record in dataset.slides[patient])}
    by_id = [learned.patients.get(fingerprint(loose_id(each))) for each in ids]
    by_content = [learned.slides.get(fingerprint(each)) for each in dataset.contents(patient)]
    return {fold for fold in by_id + by_content if fold is not None}


def _folds_of_groups(dataset: Dataset, groups: Array, learned: Folds) -> dict[int, int]:
    first: dict[int, tuple[int, str]] = {}
    for patient, group in zip(dataset.patient_ids, groups.tolist(), strict=True):
        for fold in _held_out_in(dataset, patient, learned):
            other_fold, other = first.setdefault(group, (fold, patient))
            if other_fold != fold:
                raise InputError(
                    f"every network behind these features trained on some id or slide of "
                    f"{some_of(dict.fromkeys([other, patient]))}, which must stay in one fold; "
                    "run finetune or probe again with today's patients and --hospital-folds setting"
                )
    return {group: fold for group, (fold, _) in first.items()}


def _refuse_other_class_order(dataset: Dataset, recipe: Recipe, learned: Folds) -> None:
    classes = dataset.task.score_names
    moved = any(c in classes[:i] + classes[i + 1 :] for i, c in enumerate(learned.classes))
    if recipe.holds == "probabilities" and moved:
        raise InputError(
            f"these tile probabilities are of the classes {some_of(learned.classes)}, in that "
            f"order, but the table is read as {some_of(classes)}; pass the same --positive"
        )
