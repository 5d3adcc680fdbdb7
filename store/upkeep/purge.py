"""Which slides a request to delete stands for, and erasing them from every file of a set."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from datetime import timedelta

import lance
from lance.file import LanceFileReader

from eigenslide.core.identifiers import content_of, patient_id_of
from eigenslide.core.locations import (
    is_remote,
    list_files,
    remove_file,
    remove_folder,
    storage_options,
)
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.lance_tables import open_table
from eigenslide.store.layout import SIDE_FOLDER, SlideRecord, regrouped
from eigenslide.store.sidecars import mask_uri
from eigenslide.store.upkeep.clean import drop_old_versions, rewrite_thinned


@dataclass(frozen=True)
class DeleteRequest:
    """The slides and patients that the user asked to delete."""

    slides: Set[str]
    patients: Set[str]

    def covers(self, slide_id: str, patient_id: str) -> bool:
        return slide_id in self.slides or not self.patients.isdisjoint(patient_aliases(patient_id))


def patient_aliases(patient_id: str) -> set[str]:
    """A stored id, and the patient that it stands for if it is a TCGA sample's."""
    return {patient_id, patient_id_of(patient_id)}


def grouped_slides(features: FeatureSet) -> list[SlideRecord]:
    """A set's slides, under the patient that its rows give and the one that its grouping gives."""
    grouping, stored = features.grouping.read(), features.slides()
    return [
        *(r for r in stored if r.patient_id != r.slide_id or r.slide_id not in grouping),
        *regrouped((r for r in stored if r.slide_id in grouping), grouping),
    ]


def requests_by_set(
    sets: Sequence[FeatureSet], asked: DeleteRequest
) -> dict[FeatureSet, DeleteRequest]:
    """The request for each set, with the patients' slides that the set holds as nobody's.

    Its grouping says whose they are, or another set does. Two batches often number their slides
    alike, so another set's word counts only for the same file or content.
    """
    known = {
        features: {r.slide_id: r for r in (*features.deleted.entries(), *grouped_slides(features))}
        for features in sets
    }
    theirs = {
        origin
        for features, records in known.items()
        for record in (*records.values(), *features.deleted.entries())
        if asked.covers(record.slide_id, record.patient_id)
        for origin in _origins(record)
    }
    found = {}
    for features, records in known.items():
        slides = {
            r.slide_id
            for r in records.values()
            if asked.covers(r.slide_id, r.patient_id)
            or (r.patient_id == r.slide_id and not theirs.isdisjoint(_origins(r)))
        }
        as_stored = {
            r.slide_id for r in features.slides() if asked.covers(r.slide_id, r.patient_id)
        }
        found[features] = replace(asked, slides=slides.union(as_stored, asked.slides))
    return found


def _origins(record: SlideRecord) -> set[tuple[str, str]]:
    return {(record.slide_id, o) for o in (record.source, content_of(record.digest)) if o}


class PurgePlan:
    """Where slides and patients are on disk: in any version, deleted or never committed."""

    def __init__(self, features: FeatureSet, request: DeleteRequest) -> None:
        self.features, self._request = features, request
        self._logs = features.outcomes, features.deleted
        known = [*grouped_slides(features), *(r for log in self._logs for r in log.entries())]
        by_file = dict(_ids_by_file(features))
        seen = {(r.slide_id, r.patient_id) for r in known}.union(*filter(None, by_file.values()))
        # A slide that was given to another patient is no longer this one's to erase.
        spared = {
            r.slide_id for r in features.slides() if not request.covers(r.slide_id, r.patient_id)
        }
        self.slides = {pair[0] for pair in seen if request.covers(*pair)} - spared
        self.pairs = {pair for pair in seen if pair[0] in self.slides or request.covers(*pair)}
        """Each slide and patient that must not appear together in any file."""
        self.files = {name for name, held in by_file.items() if held is None or held & self.pairs}
        bare = self.pairs - {(r.slide_id, r.patient_id) for r in known if r.slide_id in self.slides}
        self.records = [
            *(record for record in known if record.slide_id in self.slides),
            *(SlideRecord(slide_id=s, patient_id=p) for s, p in sorted(bare)),
        ]
        """What is known of those slides, under each patient that they have had."""

    def erase(self) -> list[str]:
        """Erase them, and return the tags that had to go because they held one of their files."""
        features = self.features
        tags = self._erase_rows() if self.pairs or self.files else []
        grouping = features.grouping.read()
        features.grouping.drop({s for s, p in grouping.items() if self._request.covers(s, p)})
        # A killed job may leave the mask of a slide that has no record to say whose it is.
        masks = {mask_uri(features.side_uri, record.slide_id) for record in features.slides()}
        for file in list_files(f"{features.side_uri}/masks"):
            if (uri := f"{features.side_uri}/masks/{file.base_name}") not in masks:
                remove_file(uri)
        return tags

    def _erase_rows(self) -> list[str]:
        features = self.features
        features.delete(self.slides)
        for log in self._logs:
            log.drop(lambda record: (record.slide_id, record.patient_id) in self.pairs)
        table = features.table()
        tags = [t for t in table.tags.list() if self.files & _data_files(table.checkout_version(t))]
        for tag in tags:
            table.tags.delete(tag)
        # Indices hold ids, and a vector index a coarse copy of every vector.
        for index in table.describe_indices():
            table.drop_index(index.name)
        for each in (features.table(), *(open_table(log.uri) for log in self._logs)):
            if each is not None:
                rewrite_thinned(each, deleted_share=0)
                drop_old_versions(each, timedelta(0))
        for name in self.files - _data_files(features.table()):
            remove_file(f"{features.uri}/data/{name}")
        remove_folder(features.derived.uri)
        remove_folder(features.search_uri)
        features.refresh_indices()
        return sorted(tags)


def remove_leftovers(store: FeatureStore) -> None:
    """What interrupted jobs kept in order to resume, and their half-written files."""
    side = f"{store.uri}/{SIDE_FOLDER}"
    for folder in ("predictions", "checkpoints"):
        remove_folder(f"{side}/{folder}")
    # Only a disk has half-written files, so their paths are their URIs.
    for file in [] if is_remote(side) else list_files(side):
        if file.base_name.startswith(".") and file.extension == "partial":
            remove_file(file.path)


def _data_files(table: lance.LanceDataset) -> set[str]:
    return {file.path for fragment in table.get_fragments() for file in fragment.metadata.files}


def _ids_by_file(features: FeatureSet) -> Iterator[tuple[str, set[tuple[str, str]] | None]]:
    """None for a file that a killed job left half written, and that could hold anyone."""
    table, columns = features.table(), ["slide_id", "patient_id"]
    in_use = _data_files(table).union(
        *(_data_files(table.checkout_version(tag)) for tag in table.tags.list())
    )
    for file in list_files(f"{features.uri}/data"):
        uri = f"{features.uri}/data/{file.base_name}"
        try:
            reader = LanceFileReader(uri, storage_options(uri), columns=columns)
            pairs = reader.read_all(batch_size=2**16).to_table().group_by(columns).aggregate([])
        except OSError, ValueError:
            if file.base_name in in_use:
                raise
            yield file.base_name, None
        else:
            yield file.base_name, {(r["slide_id"], r["patient_id"]) for r in pairs.to_pylist()}
