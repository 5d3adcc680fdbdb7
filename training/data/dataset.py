"""The labelled patients that a feature set has tiles for.

A model that has seen one slide of a patient recognises the others, and so knows their label.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform

from eigenslide.core.arrays import Array, mean_tile
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import content_of, loose_id, patient_id_of, tcga_barcode
from eigenslide.store.erased import Erased, patient_mark
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import SlideRecord
from eigenslide.training.cohorts.patients import names_patients
from eigenslide.training.cohorts.settings import PatientSettings, SlideType
from eigenslide.training.data.bags import BagRef, read_thinned
from eigenslide.training.data.cohort import Cohort
from eigenslide.training.data.join import join
from eigenslide.training.evaluation.shortcuts import draw_count, matched_draws, size_predicts
from eigenslide.training.settings import BagSize

log = logging.getLogger(__name__)

NO_LABEL, NO_SLIDE = "no label", "no slide"

MIN_PATIENTS = 5
MAX_SLIDES_OF_A_PATIENT = 10
MAX_COMPARED_SLIDES = 2000
MIN_WIDTH = 16
NEAR = 0.5
"""Bags are near-identical at this share of their distance to the next nearest."""
MIN_SHARE_ALIKE = 0.05

# A name's parts end at a separator, or where a block's or stain's letters follow the case's number.
_PART_END = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=[a-z]{1,3}\d{0,2}$)")

Groups = list[list[int]]


class Notes(list[str]):
    """What the user should know. Each note is shown at once, and kept for the result."""

    def __init__(self, *, quiet: bool = False) -> None:
        """Quiet notes are those of a check that is run again later."""
        super().__init__()
        self._quiet = quiet

    def add(self, note: str) -> None:
        if not self._quiet:
            log.info("%s", note)
        self.append(note)


class SizeMatching(NamedTuple):
    bags: list[BagRef]
    size_predicts_label: bool
    matched: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset(Cohort):
    """Labelled patients with their slides."""

    slides: Mapping[str, Sequence[SlideRecord]]
    table_ids: Mapping[str, Sequence[str]]
    """The ids that the table has for each patient."""
    copies: Sequence[Sequence[str]]
    """Groups of patients who share a slide's content."""
    slide_type: SlideType | None = None
    """The kind of TCGA slide that the bags hold."""
    grouping: Mapping[str, str] = field(default_factory=dict)
    """The patient of each slide whose patient the tables know, and the store's rows don't."""

    @cached_property
    def sizes(self) -> Array:
        return np.array([sum(r.tiles for r in self.slides[p]) for p in self.patient_ids])

    def contents(self, patient_id: str) -> set[str]:
        return {content_of(record.digest) for record in self.slides[patient_id] if record.digest}

    @property
    def grouped_by_tables(self) -> bool:
        """Whether some patient has several slides, and only the tables say so."""
        return any(
            len({patient_id_of(r.patient_id) for r in own}) > 1 for own in self.slides.values()
        )

    def whole_bags(self) -> list[BagRef]:
        return [BagRef(tuple(r.slide_id for r in self.slides[p])) for p in self.patient_ids]

    def match_sizes(
        self, bag_size: BagSize, *, level: float, seed: int, parts: Array | None = None
    ) -> SizeMatching:
        """Whole bags, or where their sizes give the label away, sub-bags whose sizes don't.

        `level` is that of the test for it. Patients of different `parts` are matched apart.
        """
        parts = np.zeros(len(self)) if parts is None else parts
        groups = [np.flatnonzero(parts == part) for part in np.unique(parts)]
        sizes, targets, bags = self.sizes, self.targets, self.whole_bags()
        predictive = any(
            size_predicts(self.task, targets[g], sizes[g], level=level) for g in groups
        )
        matched = bag_size == "match" or (predictive and bag_size == "auto")
        for rows in groups if matched else ():
            # Within a stratum, size still follows the label, so the strata must be narrow.
            strata = self.task.strata(targets[rows], int(np.clip(len(rows) // 10, 2, 20))).codes
            drawn = matched_draws(sizes[rows], strata, draws=draw_count(len(self)), seed=seed)
            for row, draws in zip(rows, drawn, strict=True):
                if min(draws.sizes) < sizes[row]:
                    bags[row] = replace(bags[row], draws=draws)
        return SizeMatching(bags, predictive, matched)


def dataset_of(
    cohort: Cohort,
    records: Sequence[SlideRecord],
    notes: Notes,
    *,
    slide_type: SlideType | None = None,
    grouping: Mapping[str, str] | None = None,
) -> Dataset:
    """Join a cohort with a feature set's slides. The cohort's `excluded` gains those left out."""
    joined = join(cohort, records, slide_type=slide_type, grouping=grouping)
    if joined.without_tiles and not len(joined.cohort):
        patient, reason = min(joined.without_tiles.items())
        raise InputError(f"no labelled patient has a slide to use; {patient!r} has only: {reason}")
    if not len(joined.cohort):
        raise InputError(
            f"no labelled patient has tiles: the table has {some_of(cohort.patient_ids)}, and the "
            f"slides are of {some_of(joined.only_in_store) or 'no others'}; check --id-column, "
            "and --slide-table or --patient-pattern"
        )
    for note in cohort.notes:
        notes.add(note)
    left_out = defaultdict(list)
    for slide_id, reason in joined.slides_left_out.items():
        left_out[reason].append(slide_id)
    for reason, slide_ids in left_out.items():
        listed = f"({len(slide_ids):,}): {some_of(slide_ids)}"
        notes.add(f"left out, each as {reason} {listed}; see --slide-type")
    findings = {
        "labelled patients with no slide in the feature set": joined.only_in_table,
        "patients in the feature set with no label": [
            p for p in joined.only_in_store if p not in cohort.excluded
        ],
        "labelled patients without a slide to use": tuple(joined.without_tiles),
        "patients who share a slide's content": tuple(map(" = ".join, joined.copies)),
    }
    for what, ids in findings.items():
        if ids:
            notes.add(f"{what}: {some_of(ids)}")
    excluded = {
        **dict.fromkeys(joined.only_in_store, NO_LABEL),
        **cohort.excluded,
        **dict.fromkeys(joined.only_in_table, NO_SLIDE),
        **joined.without_tiles,
    }
    by_id = {record.slide_id: record for record in records}
    slides = {patient: [by_id[s] for s in ids] for patient, ids in joined.slides.items()}
    return Dataset(
        **vars(replace(joined.cohort, excluded=excluded)),
        slides=slides,
        table_ids=joined.table_ids,
        copies=joined.copies,
        slide_type=joined.slide_type,
        grouping=joined.grouping,
    )


def checked_dataset(
    cohort: Cohort,
    slides: FeatureSet | Sequence[SlideRecord],
    settings: PatientSettings,
    notes: Notes,
) -> Dataset:
    """The labelled patients, from a feature set or from slides yet to be embedded."""
    features = slides if isinstance(slides, FeatureSet) else None
    dataset = dataset_of(
        _without_erased(cohort, features) if features else cohort,
        slides.slides() if isinstance(slides, FeatureSet) else slides,
        notes,
        slide_type=settings.slide_type,
        grouping=features.grouping.read() if features else None,
    )
    if not settings.slides_are_patients:
        _refuse_slides_as_patients(dataset, features)
    return dataset


def _without_erased(cohort: Cohort, features: FeatureSet) -> Cohort:
    """A table may still list a purged patient, whose id must not reach the results again."""
    if not (marks := Erased(features.store_uri).marks()):
        return cohort
    marks -= set(map(patient_mark, features.patients()))
    erased = {p for p in (*cohort.patient_ids, *cohort.excluded) if patient_mark(p) in marks}
    kept = cohort.take(np.array([patient not in erased for patient in cohort.patient_ids]))
    return replace(kept, excluded={p: why for p, why in cohort.excluded.items() if p not in erased})


def _refuse_slides_as_patients(dataset: Dataset, features: FeatureSet | None) -> None:
    """Stop if names or bags suggest it. Both must, where the table calls its ids patients."""
    ids, copies = dataset.patient_ids, {p for group in dataset.copies for p in group}
    alone = [
        row
        for row, patient in enumerate(ids)
        if [loose_id(record.slide_id) for record in dataset.slides[patient]] == [loose_id(patient)]
        and not tcga_barcode(patient)
    ]
    stated = names_patients(dataset.id_column)
    named = next((g for g in _by_name(alone, ids) if _share_labels(g, dataset)), None)
    groups, evidence = (None if stated else named), "names"
    if features and not groups and (named or not stated):
        # Exact copies need no asking: folds keep them together.
        alike = _by_content([row for row in alone if ids[row] not in copies], dataset, features)
        groups, evidence = (alike if _share_labels(alike, dataset) else None), "near-identical bags"
    if groups:
        raise InputError(
            f"each slide counts as a patient here, but {evidence} suggest that some share one, "
            f"such as {some_of([ids[row] for row in groups[0]])}, and scores would count one "
            "patient as several, or even as new after training on them. Say whose each slide is, "
            "with a case_id column beside slide_id or with --slide-table; or if each is another "
            "patient, pass --slides-are-patients"
        )


def _by_name(rows: Sequence[int], ids: Sequence[str]) -> Iterator[Groups]:
    """For each number of leading parts, and of trailing ones, the slides whose names share them."""
    names = {row: _PART_END.split(loose_id(ids[row])) for row in rows}
    counts = range(1, max(map(len, names.values()), default=0))
    for shared in [*(slice(count) for count in counts), *(slice(-count, None) for count in counts)]:
        by_stem = defaultdict(list)
        for row, parts in names.items():
            by_stem["".join(parts[shared])].append(row)
        if len(by_stem) >= max(MIN_PATIENTS, len(rows) / MAX_SLIDES_OF_A_PATIENT):
            yield [group for group in by_stem.values() if len(group) > 1]


def _by_content(rows: Sequence[int], dataset: Dataset, features: FeatureSet) -> Groups:
    """The small groups of slides that are far nearer to each other than to any other slide."""
    rows = rows[:MAX_COMPARED_SLIDES]
    if features.recipe.fold_width < MIN_WIDTH or len(rows) < 2 * MIN_PATIENTS:
        return []
    slides = [dataset.slides[dataset.patient_ids[row]][0] for row in rows]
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


def _share_labels(groups: Groups, dataset: Dataset) -> bool:
    """Whether labels agree within the groups, at least halfway from by chance to always."""
    labels, hospitals = dataset.strata.codes, np.array(dataset.hospitals or ())
    # The patients of a small hospital are alike too, and folds keep them together.
    whole = {tuple(np.flatnonzero(hospitals == name)) for name in set(hospitals)}
    pairs = [pair for g in groups if tuple(g) not in whole for pair in combinations(g, 2)]
    chance = np.square(np.bincount(labels) / len(labels)).sum()
    return bool(pairs and np.mean([labels[a] == labels[b] for a, b in pairs]) >= (1 + chance) / 2)
