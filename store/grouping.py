"""Whose the slides are that were stored without a patient, as the tables of `tune` last said."""

import json
from collections.abc import Iterable, Mapping, Set

from eigenslide.store.locations import read_file, write_file
from eigenslide.store.records import SlideRecord


class Grouping:
    """A file beside the table, since writing the patients into its rows would copy every vector."""

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def read(self) -> dict[str, str]:
        """The patient of each such slide, by slide id."""
        return dict(json.loads(read_file(self.uri) or "{}"))

    def write(self, patient_of: Mapping[str, str]) -> None:
        write_file(self.uri, json.dumps(patient_of, ensure_ascii=False).encode())

    def drop(self, slide_ids: Set[str]) -> None:
        if not slide_ids.isdisjoint(patient_of := self.read()):
            self.write({s: patient for s, patient in patient_of.items() if s not in slide_ids})


def regrouped(records: Iterable[SlideRecord], patient_of: Mapping[str, str]) -> list[SlideRecord]:
    """The slides under those patients, except where a patient was corrected in the store."""
    return [
        record.model_copy(update={"patient_id": patient_of[record.slide_id]})
        if record.slide_id in patient_of and not record.patient_corrected
        else record
        for record in records
    ]
