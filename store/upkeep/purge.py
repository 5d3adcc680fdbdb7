"""Erasing slides from every file of a feature set."""

from collections.abc import Iterator, Set
from datetime import timedelta

import lance
from lance.file import LanceFileReader

from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.lance_tables import open_table
from eigenslide.store.locations import list_files, remove_file, remove_folder, storage_options
from eigenslide.store.masks import mask_uri
from eigenslide.store.upkeep.clean import drop_old_versions, rewrite_thinned


class Traces:
    """Where slides and patients are on disk: in any version, deleted or never committed."""

    def __init__(self, features: FeatureSet, *, slides: Set[str], patients: Set[str]) -> None:
        self.features = features
        self.owners = {
            record.slide_id: record.patient_id
            for record in features.outcomes.read().values()
            if record.slide_id in slides or record.patient_id in patients
        }
        """Each slide that was found, with its patient."""
        pairs = dict(_ids_by_file(features.uri))
        # A slide that was given to another patient is no longer this one's to erase.
        spared = {
            record.slide_id
            for record in features.slides()
            if record.slide_id not in slides and record.patient_id not in patients
        }
        for slide_id, patient_id in (pair for held in pairs.values() for pair in held):
            if slide_id not in spared and (slide_id in slides or patient_id in patients):
                self.owners[slide_id] = patient_id
        self.files = {
            name
            for name, held in pairs.items()
            if any(slide in self.owners or patient in patients for slide, patient in held)
        }

    def erase(self) -> list[str]:
        """Erase them, and return the tags that had to go because they held one of their files."""
        features = self.features
        features.delete(self.owners.keys())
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
        for slide_id in self.owners:
            remove_file(mask_uri(features.side_uri, slide_id))
        remove_folder(features.derived.uri)
        remove_folder(features.search_uri)
        features.refresh_indices()
        return sorted(tags)


def _data_files(table: lance.LanceDataset) -> set[str]:
    return {file.path for fragment in table.get_fragments() for file in fragment.metadata.files}


def _ids_by_file(table_uri: str) -> Iterator[tuple[str, set[tuple[str, str]]]]:
    for file in list_files(f"{table_uri}/data"):
        uri = f"{table_uri}/data/{file.base_name}"
        if file.extension != "lance":
            continue
        columns = ["slide_id", "patient_id"]
        reader = LanceFileReader(uri, storage_options(uri), columns=columns)
        pairs = reader.read_all(batch_size=2**16).to_table().group_by(columns).aggregate([])
        yield file.base_name, {(row["slide_id"], row["patient_id"]) for row in pairs.to_pylist()}
