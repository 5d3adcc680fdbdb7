"""Matching a cohort's patients with the slides of a feature set."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import IdIndex, content_of, loose_id, patient_id_of, tcga_barcode
from eigenslide.store.layout import SlideRecord, regrouped
from eigenslide.training.cohorts.hospitals import UNKNOWN_HOSPITAL
from eigenslide.training.cohorts.settings import SlideType
from eigenslide.training.cohorts.slide_types import (
    best_type,
    is_normal,
    of_other_types,
    sample_of_slide,
)
from eigenslide.training.data.cohort import Cohort


@dataclass(frozen=True)
class Joined:
    cohort: Cohort
    """The patients who have a label and tiles, under the ids to split folds by."""
    table_ids: Mapping[str, tuple[str, ...]]
    """The ids that the table has for each of those patients."""
    slides: Mapping[str, tuple[str, ...]]
    """Each of those patients' finished slides."""
    only_in_table: tuple[str, ...]
    """Labelled patients with no slide in the store."""
    only_in_store: tuple[str, ...]
    """The store's patients that no label reaches."""
    without_tiles: Mapping[str, str]
    """Labelled patients whose slides are all blank, failed or left out, each with the reason."""
    copies: tuple[tuple[str, ...], ...]
    """Groups of patients who share a slide's content. Folds must not separate a group."""
    slide_type: SlideType | None
    """The kind of TCGA slide that was kept."""
    slides_left_out: Mapping[str, str]
    """Slides of another kind, or of another sample than the label's, each with the reason."""
    grouping: Mapping[str, str]
    """The patient of each slide whose patient the tables know, and the store's rows don't."""


def join(
    cohort: Cohort,
    records: Sequence[SlideRecord],
    *,
    slide_type: SlideType | None = None,
    grouping: Mapping[str, str] | None = None,
) -> Joined:
    """Find each patient's slides: those that the tables list, else those of that id.

    `grouping` is what earlier tables said, and serves where these list no slides.
    """
    stored = sorted(records, key=lambda record: record.slide_id)
    cohort = with_one_spelling(cohort, {i for r in stored for i in (r.slide_id, _patient(r))})
    listed = _by_listed_slides(cohort, stored)
    records = stored if listed else regrouped(stored, grouping or {})
    owned, by_tables = listed or _by_id(cohort, records), bool(listed)
    told = {record.slide_id: patient for patient, own in listed.items() for record in own}
    told = told or {record.slide_id: _patient(record) for record in records}

    rows: dict[str, list[int]] = defaultdict(list)
    slides: dict[str, dict[str, SlideRecord]] = defaultdict(dict)
    for row, table_id in enumerate(cohort.patient_ids):
        for record in owned.get(table_id, ()):
            # A table with a row for each slide relies on the store to say who the patient is.
            patient = table_id if by_tables else _patient(record)
            rows[patient].append(row)
            slides[patient][record.slide_id] = record
    for patient, merged in rows.items():
        _check_agreement(cohort, patient, merged)

    samples = {p: cohort.samples.get(cohort.patient_ids[rows[p][0]]) for p in slides}
    slide_type, left_out = _choose_slides(slides, samples, slide_type)
    done = {
        patient: [r for s, r in slides[patient].items() if r.state == "done" and s not in left_out]
        for patient in sorted(slides)
    }
    usable = {patient: finished for patient, finished in done.items() if finished}
    reached = {_patient(record) for found in slides.values() for record in found.values()}
    return Joined(
        cohort=_with_hospitals(
            replace(cohort.take([rows[p][0] for p in usable]), patient_ids=tuple(usable)), usable
        ),
        table_ids={p: tuple(cohort.patient_ids[row] for row in rows[p]) for p in usable},
        slides={p: tuple(sorted(r.slide_id for r in found)) for p, found in usable.items()},
        only_in_table=tuple(p for p in cohort.patient_ids if p not in owned),
        only_in_store=tuple(sorted({_patient(record) for record in records} - reached)),
        without_tiles={
            patient: "; ".join(
                sorted({left_out.get(s) or r.reason or r.state for s, r in slides[patient].items()})
            )
            for patient in done
            if patient not in usable
        },
        copies=_copies(usable),
        slide_type=slide_type,
        slides_left_out=left_out,
        grouping={
            r.slide_id: told[r.slide_id]
            for r in stored
            if loose_id(told.get(r.slide_id, _patient(r))) != loose_id(_patient(r))
        },
    )


def with_one_spelling(cohort: Cohort, stored_ids: Collection[str] = ()) -> Cohort:
    """Merge ids such as `P1` and `p1`, unless the store too has both."""
    spellings = defaultdict(list)
    for row, patient in enumerate(cohort.patient_ids):
        spellings[loose_id(patient)].append(row)
    for other in sorted(cohort.other_labels):
        for row in spellings.get(loose_id(other), ()):
            if not all(each in stored_ids for each in (cohort.patient_ids[row], other)):
                raise InputError(
                    f"the table's {some_of([cohort.patient_ids[row], other])} are one patient, "
                    "but have conflicting labels; give them the same value"
                )
    dropped, names = set[int](), dict(cohort.slide_names)
    for rows in spellings.values():
        rows.sort(key=lambda row: cohort.patient_ids[row] not in stored_ids)
        kept, *others = (cohort.patient_ids[row] for row in rows)
        if others and others[0] not in stored_ids:
            _check_agreement(cohort, kept, rows)
            dropped.update(rows[1:])
            if listed := [name for each in (kept, *others) for name in names.pop(each, ())]:
                names[kept] = tuple(listed)
    kept_rows = (row for row in range(len(cohort)) if row not in dropped)
    return replace(cohort.take(kept_rows), slide_names=names)


def _choose_slides(
    slides: Mapping[str, Mapping[str, SlideRecord]],
    samples: Mapping[str, frozenset[str] | None],
    slide_type: SlideType | None,
) -> tuple[SlideType | None, dict[str, str]]:
    """The kind of slide to use, and the slides to leave out."""
    left_out, covered = {}, []
    for patient, own in slides.items():
        labelled = samples[patient]
        for slide_id, record in own.items():
            if labelled and (sample := sample_of_slide(slide_id)) and sample not in labelled:
                left_out[slide_id] = "a slide of another sample than the label's"
            # A label that is about normal tissue alone can mean no other slides.
            elif slide_type or not (labelled and all(map(is_normal, labelled))):
                covered.append(record)
    slide_type = slide_type or best_type(r.slide_id for r in covered if r.state == "done")
    return slide_type, left_out | of_other_types((r.slide_id for r in covered), slide_type)


def _with_hospitals(cohort: Cohort, slides: Mapping[str, Sequence[SlideRecord]]) -> Cohort:
    """Barcodes give the hospitals even where only the slides are named by them."""
    barcodes = [tcga_barcode(slides[patient][0].slide_id) for patient in cohort.patient_ids]
    if cohort.hospitals is not None or not any(barcodes):
        return cohort
    return replace(cohort, hospitals=tuple(b.hospital if b else UNKNOWN_HOSPITAL for b in barcodes))


def _patient(record: SlideRecord) -> str:
    return patient_id_of(record.patient_id)


def _match(spellings: Collection[str], ids: Collection[str]) -> dict[str, str]:
    """For each spelling, the stored id that it stands for. An exact spelling has first claim."""
    index = IdIndex(ids)
    matches = {spelling: spelling for spelling in spellings if spelling in ids}
    for spelling in sorted(set(spellings) - set(matches)):
        free = [found for found in index.candidates(spelling) if found not in spellings]
        if len(free) > 1:
            raise InputError(
                f"the table's id {spelling!r} could be any of {some_of(free)} in the store; "
                "spell it as the store does"
            )
        if free:
            matches[spelling] = free[0]
    return matches


def _by_id(cohort: Cohort, records: Sequence[SlideRecord]) -> dict[str, list[SlideRecord]]:
    """The table's ids are the store's patients or, where that matches more, its slides."""
    by_patient: dict[str, list[SlideRecord]] = defaultdict(list)
    for record in records:
        by_patient[_patient(record)].append(record)
    by_slide = {record.slide_id: [record] for record in records}
    table_ids = {*cohort.patient_ids, *cohort.excluded}
    readings = [
        {spelling: stored[found] for spelling, found in _match(table_ids, stored).items()}
        for stored in (by_patient, by_slide)
    ]
    return max(readings, key=len)


def _by_listed_slides(
    cohort: Cohort, records: Sequence[SlideRecord]
) -> dict[str, list[SlideRecord]]:
    by_slide = {record.slide_id: record for record in records}
    matches = _match({name for names in cohort.slide_names.values() for name in names}, by_slide)
    owned: dict[str, list[SlideRecord]] = defaultdict(list)
    owners: dict[str, tuple[str, str]] = {}
    for patient, names in cohort.slide_names.items():
        for record in (by_slide[matches[name]] for name in names if name in matches):
            owned[patient].append(record)
            other, other_slide = owners.setdefault(_patient(record), (patient, record.slide_id))
            if other != patient:
                raise InputError(
                    f"the tables give slide {other_slide!r} to patient {other!r} and slide "
                    f"{record.slide_id!r} to {patient!r}, but in the store both belong to "
                    f"{_patient(record)!r}; correct whichever is wrong"
                )
    return dict(owned)


def _check_agreement(cohort: Cohort, patient: str, rows: list[int]) -> None:
    if len(rows) == 1:
        return
    own = cohort.take(rows)
    columns: dict[str, Iterable[object] | None] = {
        "labels": map(str, own.targets.tolist()),
        "splits": own.splits,
        "folds": own.folds,
        "hospitals": own.hospitals,
        "clinical values": own.clinical,
        **{f"values of {name!r}": values for name, values in own.covariates.items()},
    }
    for name, values in columns.items():
        if values is not None and len(set(values)) > 1:
            raise InputError(
                f"the table's {some_of(sorted(set(own.patient_ids)))} are one patient, "
                f"{patient!r}, but have conflicting {name}; give them the same value"
            )


def _copies(slides: Mapping[str, list[SlideRecord]]) -> tuple[tuple[str, ...], ...]:
    sharing: dict[str, set[str]] = defaultdict(set)
    for patient, records in slides.items():
        for record in records:
            if record.digest:
                sharing[content_of(record.digest)].add(patient)
    groups: dict[str, frozenset[str]] = {}
    for patients in sharing.values():
        if len(patients) > 1:
            group = frozenset(patients).union(*(groups.get(patient, ()) for patient in patients))
            groups |= dict.fromkeys(group, group)
    return tuple(sorted(tuple(sorted(group)) for group in set(groups.values())))
