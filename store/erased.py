"""Whom a purge erased from a store, so that a later job doesn't bring them back."""

import logging
from collections.abc import Callable, Iterable, Set

from eigenslide.core.errors import some_of
from eigenslide.core.identifiers import content_of, loose_id, patient_id_of, short_hash
from eigenslide.core.locations import list_files, remove_file, write_file
from eigenslide.store.layout import SIDE_FOLDER

log = logging.getLogger(__name__)

_CONTENT = "content"


def patient_mark(patient_id: str) -> str:
    return f"patient-{short_hash(loose_id(patient_id_of(patient_id)))}"


def slide_mark(slide_id: str) -> str:
    return f"slide-{short_hash(loose_id(slide_id))}"


def content_mark(digest: str) -> str:
    return f"{_CONTENT}-{short_hash(content_of(digest))}"


class Erased:
    """An empty file for each hash, so that two writers can't lose each other's."""

    def __init__(self, store_uri: str) -> None:
        self._uri = f"{store_uri}/{SIDE_FOLDER}/erased"

    def marks(self) -> set[str]:
        return {file.base_name for file in list_files(self._uri)}

    def add(self, marks: Iterable[str]) -> None:
        for mark in marks:
            write_file(f"{self._uri}/{mark}", b"")

    def remove(self, marks: Iterable[str]) -> None:
        for mark in marks:
            remove_file(f"{self._uri}/{mark}")


class Admission:
    """Decides which of one job's slides may enter. Those in `held` are there already."""

    def __init__(self, store_uri: str, *, held: Set[str], readmit: bool) -> None:
        self._erased, self._held, self._readmit = Erased(store_uri), held, readmit
        self._marks = self._erased.marks()
        self._knows_content = any(mark.startswith(_CONTENT) for mark in self._marks)
        self._lifted: set[str] = set()
        self.left_out: set[str] = set()

    def admits(self, slide_id: str, patient_id: str, digest: Callable[[], str] = str) -> bool:
        """`digest` may read the slide, so it is called only if the answer depends on it."""
        if not self._marks or (slide_id in self._held and not self._readmit):
            return True
        found = self._marks & {slide_mark(slide_id), patient_mark(patient_id)}
        if self._knows_content and (self._readmit or not found):
            found |= self._marks & {content_mark(digest())}
        if self._readmit:
            self._lifted.update(found)
        elif found:
            self.left_out.add(slide_id)
        return slide_id not in self.left_out

    def log_left_out(self) -> None:
        if self.left_out:
            log.info(
                "left out %s, because a purge erased them or their patient; --readmit takes them",
                some_of(sorted(self.left_out)),
            )

    def commit(self) -> None:
        """Later jobs need no flag for the slides and patients that this one readmitted."""
        self._erased.remove(self._lifted)
