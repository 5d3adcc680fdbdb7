"""The labelled patients that a feature set has tiles for."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import content_of, patient_id_of
from eigenslide.store.records import SlideRecord
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import Cohort
from eigenslide.training.cohorts.join import join
from eigenslide.training.evaluation.bag_size import draw_count, matched_draws, size_predicts_label
from eigenslide.training.evaluation.metrics import Patients
from eigenslide.training.search.summaries import Source

log = logging.getLogger(__name__)


class Notes(list[str]):
    """What the user should know. Each note is shown at once, and kept for the result."""

    def add(self, note: str) -> None:
        log.info("%s", note)
        self.append(note)


@dataclass(frozen=True)
class Sample:
    cohort: Cohort
    slides: Mapping[str, Sequence[SlideRecord]]
    copies: Sequence[Sequence[str]]
    """Groups of patients who share a slide's content."""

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


def sample_of(cohort: Cohort, records: Sequence[SlideRecord], notes: Notes) -> Sample:
    """Join a cohort with a feature set's slides. The cohort's `excluded` gains those left out."""
    joined = join(cohort, records)
    if not len(joined.cohort):
        raise InputError(
            f"no labelled patient has tiles: the table has {some_of(cohort.patient_ids)}, and the "
            f"feature set has {some_of(joined.only_in_store) or 'no others'}; check --id-column"
        )
    for note in cohort.notes:
        notes.add(note)
    findings = {
        "labelled patients with no slide in the feature set": joined.only_in_table,
        "patients in the feature set with no label": joined.only_in_store,
        "labelled patients whose slides have no tiles": tuple(joined.without_tiles),
        "patients who share a slide's content": tuple(map(" = ".join, joined.copies)),
    }
    for what, ids in findings.items():
        if ids:
            notes.add(f"{what}: {some_of(ids)}")
    excluded = {
        **dict.fromkeys(joined.only_in_store, "no label"),
        **cohort.excluded,
        **dict.fromkeys(joined.only_in_table, "no slide"),
        **joined.without_tiles,
    }
    by_id = {record.slide_id: record for record in records}
    slides = {patient: [by_id[s] for s in ids] for patient, ids in joined.slides.items()}
    if split := [
        p for p, own in slides.items() if len({patient_id_of(r.patient_id) for r in own}) > 1
    ]:
        notes.add(
            f"only the tables say which slides belong to {some_of(split)}, so `predict` and "
            "`serve` would score each alone; tell the store too, by running `import` again with "
            "--slide-table, or `embed` with a manifest"
        )
    return Sample(replace(joined.cohort, excluded=excluded), slides, joined.copies)
