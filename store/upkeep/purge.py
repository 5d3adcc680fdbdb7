"""Erasing slides from every file of a feature set."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from datetime import timedelta

import lance
from lance.file import LanceFileReader

from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.identifiers import patient_id_of
from eigenslide.store.lance_tables import open_table
from eigenslide.store.locations import list_files, remove_file, remove_folder, storage_options
from eigenslide.store.masks import mask_uri
from eigenslide.store.upkeep.clean import drop_old_versions, rewrite_thinned


@dataclass(frozen=True)
class Unwanted:
    """The slides and patients that the user asked to delete."""

    slides: Set[str]
    patients: Set[str]

    def covers(self, slide_id: str, patient_id: str) -> bool:
        return slide_id in self.slides or not self.patients.isdisjoint(names_of(patient_id))


def names_of(patient_id: str) -> set[str]:
    """A stored id, and the patient that it stands for if it is a TCGA sample's."""
    return {patient_id, patient_id_of(patient_id)}


class Traces:
    """Where slides and patients are on disk: in any version, deleted or never committed."""

    def __init__(self, features: FeatureSet, unwanted: Unwanted) -> None:
        self.features = features
        by_file = dict(_ids_by_file(features))
        seen = _logged_ids(features).union(*filter(None, by_file.values()))
        # A slide that was given to another patient is no longer this one's to erase.
        spared = {
            r.slide_id for r in features.slides() if not unwanted.covers(r.slide_id, r.patient_id)
        }
        self.slides = {pair[0] for pair in seen if unwanted.covers(*pair)} - spared
        self.pairs = {pair for pair in seen if pair[0] in self.slides or unwanted.covers(*pair)}
        """Each slide and patient that must not appear together in any file."""
        self.files = {name for name, held in by_file.items() if held is None or held & self.pairs}

    def erase(self) -> list[str]:
        """Erase them, and return the tags that had to go because they held one of their files."""
        features = self.features
        features.delete(self.slides)
        features.outcomes.drop(lambda record: (record.slide_id, record.patient_id) in self.pairs)
        table = features.table()
        tags = [t for t in table.tags.list() if self.files & _data_files(table.checkout_version(t))]
        for tag in tags:
            table.tags.delete(tag)
        # Indices hold ids, and a vector index a coarse copy of every vector.
        for index in table.describe_indices():
            table.drop_index(index.name)
        for each in (features.table(), open_table(features.outcomes.uri)):
            if each is not None:
                rewrite_thinned(each, deleted_share=0)
                drop_old_versions(each, timedelta(0))
        for name in self.files - _data_files(features.table()):
            remove_file(f"{features.uri}/data/{name}")
        for slide_id in self.slides:
            remove_file(mask_uri(features.side_uri, slide_id))
        remove_folder(features.derived.uri)
        remove_folder(features.search_uri)
        features.refresh_indices()
        return sorted(tags)


def _data_files(table: lance.LanceDataset) -> set[str]:
    return {file.path for fragment in table.get_fragments() for file in fragment.metadata.files}


def _logged_ids(features: FeatureSet) -> set[tuple[str, str]]:
    return {(record.slide_id, record.patient_id) for record in features.outcomes.entries()}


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
        except (OSError, ValueError):
            if file.base_name in in_use:
                raise
            yield file.base_name, None
        else:
            yield file.base_name, {(r["slide_id"], r["patient_id"]) for r in pairs.to_pylist()}
