"""From the files of CLAM, TRIDENT or STAMP to slides."""

from collections.abc import Mapping, Sequence

from eigenslide.store.errors import InputError, SlideError
from eigenslide.store.exchange.feature_file import Header, read_header, read_slide
from eigenslide.store.exchange.ingest import Offer, failed, threads
from eigenslide.store.exchange.listing import FeatureFile
from eigenslide.store.exchange.patients import Patients
from eigenslide.store.identifiers import slide_id_of
from eigenslide.store.layout import short_hash
from eigenslide.store.recipe import Recipe
from eigenslide.store.records import SlideRecord
from eigenslide.store.unfinished import UNFINISHED


def offer_files(
    files: Sequence[FeatureFile],
    patients: Patients,
    *,
    encoder: str | None,
    known: Mapping[str, SlideRecord],
    stored_recipe: Recipe | None,
) -> Offer:
    """Look at each file that the set hasn't seen, so that a mixture is refused before any work."""
    finished = {record.stamp: record for record in known.values() if record.state != "failed"}

    def look(file: FeatureFile) -> Header:
        stamp = UNFINISHED if file.problem else short_hash(file.stamp, encoder)
        old = finished.get(stamp)
        try:
            if file.problem:
                raise SlideError(file.problem)
            if old and patients.with_mpp(old, file.stem).mpp == old.mpp:
                return Header(old, None)
            header = read_header(file, encoder=encoder)
        except SlideError as error:
            record = SlideRecord(slide_id=slide_id_of(f"{file.stem}.h5"), patient_id="")
            header = Header(failed(record, error), None)
        record = header.record.model_copy(update={"source": file.uri, "stamp": stamp})
        return Header(patients.with_mpp(record, file.stem), header.recipe)

    records, first = [], None
    with threads() as pool:
        for file, header in zip(files, pool.map(look, files), strict=True):
            records.append(_with_patient(header.record, file, patients))
            if header.recipe:
                first = first or (file, header.recipe)
                _check_alike(*first, file, header.recipe)
    by_id = _by_id(files, records)
    recipe = first[1] if first else stored_recipe
    failures = [record for record in records if record.state == "failed"]
    if recipe is None:
        why = f"{failures[0].slide_id!r}: {failures[0].reason}" if failures else "all are empty"
        raise InputError(f"none of the {len(files):,} files has features to import; {why}")
    return Offer(
        recipe,
        [record for record in records if record.state != "failed"],
        lambda record: read_slide(by_id[record.slide_id], record, recipe),
        failures,
    )


def _with_patient(record: SlideRecord, file: FeatureFile, patients: Patients) -> SlideRecord:
    try:
        patient_id = patients.of(file.stem, otherwise=record.patient_id)
    except SlideError as error:
        record, patient_id = failed(record, record.reason or error), record.slide_id
    return record.model_copy(update={"patient_id": patient_id})


def _check_alike(first: FeatureFile, wanted: Recipe, file: FeatureFile, recipe: Recipe) -> None:
    if recipe != wanted and (differences := recipe.differences(wanted)):
        raise InputError(
            f"{file.uri!r} was not made as {first.uri!r} was: its {'; its '.join(differences)}. "
            "Import each kind from a folder of its own, into a feature set of its own"
        )


def _by_id(files: Sequence[FeatureFile], records: Sequence[SlideRecord]) -> dict[str, FeatureFile]:
    by_id: dict[str, FeatureFile] = {}
    for file, record in zip(files, records, strict=True):
        if (other := by_id.setdefault(record.slide_id, file)) is not file:
            raise InputError(
                f"{other.uri!r} and {file.uri!r} would both be slide {record.slide_id!r}; "
                "rename one, or give a folder that holds only one of them"
            )
    return by_id
