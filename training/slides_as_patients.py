"""Noticing that slides which count as patients are in truth several slides of one patient.

A model that has seen one slide of a patient recognises the others, and so knows their label.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.spatial.distance import pdist, squareform

from eigenslide.store.erased import Erased, patient_mark
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.identifiers import loose_id, tcga_barcode
from eigenslide.store.records import SlideRecord
from eigenslide.training.aggregators.bags import mean_tile
from eigenslide.training.cohorts.cohort import Cohort
from eigenslide.training.cohorts.patients import names_patients
from eigenslide.training.cohorts.settings import PatientSettings
from eigenslide.training.sample import Notes, Sample, sample_of
from eigenslide.training.tile_samples import read_thinned

MIN_PATIENTS = 5
MAX_SLIDES_OF_A_PATIENT = 10
MAX_COMPARED_SLIDES = 2000
MIN_WIDTH = 16
NEAR = 0.5
"""Bags are near-identical at this share of their distance to the next nearest."""
MIN_SHARE_ALIKE = 0.05

# A name's parts end at a separator, or where a block's letter follows the case's number.
_PART_END = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=[a-z]\d{0,2}$)|$")

Groups = list[list[int]]


def checked_sample(
    cohort: Cohort,
    slides: FeatureSet | Sequence[SlideRecord],
    settings: PatientSettings,
    notes: Notes,
) -> Sample:
    """The labelled patients, from a feature set or from slides yet to be embedded."""
    features = slides if isinstance(slides, FeatureSet) else None
    sample = sample_of(
        _without_erased(cohort, features) if features else cohort,
        slides.slides() if isinstance(slides, FeatureSet) else slides,
        notes,
        slide_type=settings.slide_type,
        grouping=features.grouping.read() if features else None,
    )
    if not settings.slides_are_patients:
        _refuse_slides_as_patients(sample, features)
    return sample


def _without_erased(cohort: Cohort, features: FeatureSet) -> Cohort:
    """A table may still list a purged patient, whose id must not reach the results again."""
    if not (marks := Erased(features.store_uri).marks()):
        return cohort
    marks -= set(map(patient_mark, features.patients()))
    erased = {p for p in (*cohort.patient_ids, *cohort.excluded) if patient_mark(p) in marks}
    kept = cohort.take(np.array([patient not in erased for patient in cohort.patient_ids]))
    return replace(kept, excluded={p: why for p, why in cohort.excluded.items() if p not in erased})


def _refuse_slides_as_patients(sample: Sample, features: FeatureSet | None) -> None:
    """Stop if names or bags suggest it. Both must, where the table calls its ids patients."""
    ids, copies = sample.cohort.patient_ids, {p for group in sample.copies for p in group}
    alone = [
        row
        for row, patient in enumerate(ids)
        if [loose_id(record.slide_id) for record in sample.slides[patient]] == [loose_id(patient)]
        and not tcga_barcode(patient)
    ]
    stated = names_patients(sample.cohort.id_column)
    named = next((g for g in _by_name(alone, ids) if _share_labels(g, sample)), None)
    groups, evidence = (None if stated else named), "names"
    if features and not groups and (named or not stated):
        # Exact copies need no asking: folds keep them together.
        alike = _by_content([row for row in alone if ids[row] not in copies], sample, features)
        groups, evidence = (alike if _share_labels(alike, sample) else None), "near-identical bags"
    if groups:
        raise InputError(
            f"each slide counts as a patient here, but {evidence} suggest that some share one, "
            f"such as {some_of([ids[row] for row in groups[0]])}, and scores would count one "
            "patient as several, or even as new after training on them. Say whose each slide is, "
            "with a case_id column beside slide_id or with --slide-table; or if each is another "
            "patient, pass --slides-are-patients"
        )


def _by_name(rows: Sequence[int], ids: Sequence[str]) -> Iterator[Groups]:
    """For each number of leading parts, the slides whose names share them."""
    names = {row: loose_id(ids[row]) for row in rows}
    ends = {row: [end.start() for end in _PART_END.finditer(name)] for row, name in names.items()}
    for parts in range(max(map(len, ends.values()), default=0)):
        by_stem = defaultdict(list)
        for row, name in names.items():
            by_stem[name[: ends[row][min(parts, len(ends[row]) - 1)]]].append(row)
        if len(by_stem) >= max(MIN_PATIENTS, len(rows) / MAX_SLIDES_OF_A_PATIENT):
            yield [group for group in by_stem.values() if len(group) > 1]


def _by_content(rows: Sequence[int], sample: Sample, features: FeatureSet) -> Groups:
    """The small groups of slides that are far nearer to each other than to any other slide."""
    rows = rows[:MAX_COMPARED_SLIDES]
    if features.recipe.fold_width < MIN_WIDTH or len(rows) < 2 * MIN_PATIENTS:
        return []
    slides = [sample.slides[sample.cohort.patient_ids[row]][0] for row in rows]
    means = np.stack([mean_tile(tiles) for tiles in read_thinned(features, slides)])
    distances = squareform(pdist(means / np.maximum(means.std(axis=0), 1e-12)))
    most = min(MAX_SLIDES_OF_A_PATIENT, len(rows) // MIN_PATIENTS)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, : most + 1]
    reach = np.take_along_axis(distances, nearest, axis=1)
    seen_from = defaultdict(list)
    for slide, gap in np.argwhere(reach[:, 1:-1] < NEAR * reach[:, 2:]).tolist():
        seen_from[frozenset(nearest[slide, : gap + 2].tolist())].append(slide)
    groups = [[rows[i] for i in own] for group, own in seen_from.items() if group == set(own)]
    enough = len(groups) > 1 and sum(map(len, groups)) >= MIN_SHARE_ALIKE * len(rows)
    return groups if enough else []


def _share_labels(groups: Groups, sample: Sample) -> bool:
    """Whether labels agree within the groups, at least halfway from by chance to always."""
    labels, hospitals = sample.cohort.labels, np.array(sample.cohort.hospitals or ())
    # The patients of a small hospital are alike too, and folds keep them together.
    whole = {tuple(np.flatnonzero(hospitals == name)) for name in set(hospitals)}
    pairs = [pair for g in groups if tuple(g) not in whole for pair in combinations(g, 2)]
    chance = np.square(np.bincount(labels) / len(labels)).sum()
    return bool(pairs and np.mean([labels[a] == labels[b] for a, b in pairs]) >= (1 + chance) / 2)
