"""The labelled patients that a feature set has tiles for."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import content_of, patient_id_of
from eigenslide.store.records import SlideRecord
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import Cohort
from eigenslide.training.cohorts.join import join
from eigenslide.training.cohorts.settings import SlideType
from eigenslide.training.evaluation.bag_size import draw_count, matched_draws, size_predicts_label
from eigenslide.training.evaluation.metrics import Patients
from eigenslide.training.search.summaries import Source

log = logging.getLogger(__name__)

NO_LABEL, NO_SLIDE = "no label", "no slide"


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


@dataclass(frozen=True)
class Sample:
    cohort: Cohort
    slides: Mapping[str, Sequence[SlideRecord]]
    copies: Sequence[Sequence[str]]
    """Groups of patients who share a slide's content."""
    slide_type: SlideType | None = None
    """The kind of TCGA slide that the bags hold."""
    grouping: Mapping[str, str] = field(default_factory=dict)
    """The patient of each slide whose patient the tables know, and the store's rows don't."""

    def __len__(self) -> int:
        return len(self.cohort)

    @cached_property
    def sizes(self) -> Array:
        return np.array([sum(r.tiles for r in self.slides[p]) for p in self.cohort.patient_ids])

    def take(self, rows: Array) -> Self:
        return replace(self, cohort=self.cohort.take(rows))

    def in_split(self, split: str) -> Array:
        return np.array([own == split for own in self.cohort.splits or ["train"] * len(self)])

    def contents(self, patient_id: str) -> set[str]:
        return {content_of(record.digest) for record in self.slides[patient_id] if record.digest}

    @property
    def grouped_by_tables(self) -> bool:
        """Whether some patient has several slides, and only the tables say so."""
        return any(
            len({patient_id_of(r.patient_id) for r in own}) > 1 for own in self.slides.values()
        )

    def patients(self, folds: Array | None = None) -> Patients:
        clinical = self.cohort.clinical or (None,) * len(self)
        place = {value: index for index, value in enumerate(dict.fromkeys(clinical))}
        return Patients(
            labels=self.cohort.labels,
            folds=np.zeros(len(self), int) if folds is None else folds,
            clinical=np.array([place[value] for value in clinical]),
            clinical_values=tuple(place),
            hospitals=np.array(self.cohort.hospitals or (), object),
        )

    def size_predicts_label(self, *, level: float) -> bool:
        return size_predicts_label(self.sizes, self.cohort.labels, level=level)

    def sources(self, *, matched_within: Iterable[Array] = (), seed: int = 0) -> list[Source]:
        """Each patient's tiles, as sub-bags of matched sizes for the patients of each mask."""
        ids = self.cohort.patient_ids
        sources = [Source(tuple(record.slide_id for record in self.slides[p])) for p in ids]
        for rows in map(np.flatnonzero, matched_within):
            sizes, labels = self.sizes[rows], self.cohort.labels[rows]
            drawn = matched_draws(sizes, labels, draws=draw_count(len(self)), seed=seed)
            for row, draws in zip(rows, drawn, strict=True):
                if min(draws.sizes) < self.sizes[row]:
                    sources[row] = replace(sources[row], draws=draws)
        return sources


def sample_of(
    cohort: Cohort,
    records: Sequence[SlideRecord],
    notes: Notes,
    *,
    slide_type: SlideType | None = None,
    grouping: Mapping[str, str] | None = None,
) -> Sample:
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
        notes.add(f"left out, each as {reason} ({len(slide_ids):,}): {some_of(slide_ids)}")
    findings = {
        "labelled patients with no slide in the feature set": joined.only_in_table,
        "patients in the feature set with no label": joined.only_in_store,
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
    cohort = replace(joined.cohort, excluded=excluded)
    return Sample(cohort, slides, joined.copies, joined.slide_type, joined.grouping)
