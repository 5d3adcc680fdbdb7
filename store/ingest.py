"""Which slides a feature set takes, and writing them in bounded memory."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyarrow.fs import FileType

from eigenslide.core.errors import InputError, SlideError, some_of
from eigenslide.core.identifiers import (
    content_of,
    loose_id,
    patient_id_of,
    short_hash,
    tcga_barcode,
)
from eigenslide.core.locations import filesystem, list_files, remove_file, write_file
from eigenslide.core.progress import track
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.layout import SIDE_FOLDER, Failure, IngestReport, SlideRecord, Tiles
from eigenslide.store.recipe import Recipe

log = logging.getLogger(__name__)

_CONTENT = "content"

THREADS = 4
FRAGMENT_VALUES = 2**25
"""64 MB in half precision."""
FRAGMENT_ROWS = 2**17
"""With narrow vectors it is the ids that fill memory."""
COMMIT_EVERY_S = 10

_TELLING_VALUES = 8


@dataclass(frozen=True)
class Needed:
    todo: list[SlideRecord]
    moved: dict[str, str]
    """Finished slides whose source now names another patient, with that patient."""


def needed(
    offered: Iterable[SlideRecord],
    known: Mapping[str, SlideRecord],
    *,
    outdated: Callable[[SlideRecord, SlideRecord], bool],
    patients_stated: bool = True,
    may_move: bool = False,
) -> Needed:
    """Compare a source's slides with the stored ones. A patient corrected in the store stays.

    `outdated(stored, offered)` says whether a finished slide must be done again. Unless the user
    has stated the patients, a slide keeps its stored one: forgetting an option must not split a
    patient across folds. `may_move` is for a set that only mirrors its source, and lets a slide
    pass from one patient to another.
    """
    todo, moved, changes = [], {}, []
    without_patient = slides_without_patient(known.values())
    for new in offered:
        old = known.get(new.slide_id)
        if old and old.patient_corrected:
            new = new.model_copy(update={"patient_id": old.patient_id, "patient_corrected": True})
        elif (
            old
            and not patients_stated
            and old.slide_id not in without_patient
            and _differ(old, new)
        ):
            new = new.model_copy(update={"patient_id": old.patient_id})
        if old is None or old.state == "failed":
            todo.append(new)
            continue
        if outdated(old, new):
            _refuse_namesake(old, new)
            todo.append(new)
        elif old.patient_id != new.patient_id:
            moved[new.slide_id] = new.patient_id
        if _differ(old, new):
            changes.append((old, new))
    if changes and not may_move:
        _refuse_moves([(old, new) for old, new in changes if old.slide_id not in without_patient])
        given = some_of(f"{new.slide_id} to {new.patient_id}" for _, new in changes)
        log.info("slides that were each their own patient now go to a patient: %s", given)
    return Needed(todo, moved)


def slides_without_patient(records: Iterable[SlideRecord]) -> set[str]:
    """The slides that are their own patient only because nobody said whose they are."""
    records = list(records)
    counts = Counter(record.patient_id for record in records)
    return {
        r.slide_id
        for r in records
        if r.patient_id == r.slide_id
        and counts[r.patient_id] == 1
        and not (r.patient_corrected or tcga_barcode(r.patient_id))
    }


def _differ(old: SlideRecord, new: SlideRecord) -> bool:
    return patient_id_of(old.patient_id) != patient_id_of(new.patient_id)


def _refuse_moves(moves: list[tuple[SlideRecord, SlideRecord]]) -> None:
    """A shifted row in a table would otherwise put a slide under another patient's label."""
    if moves:
        old, new = moves[0]
        others = f" (and so would {some_of(o.slide_id for o, _ in moves[1:])})" if moves[1:] else ""
        raise InputError(
            f"slide {old.slide_id!r} would move from patient {old.patient_id!r} to "
            f"{new.patient_id!r}{others}. If the store is right, correct the table or the pattern; "
            "if not, run `store reassign --slide SLIDE --patient PATIENT` first"
        )


def _refuse_namesake(old: SlideRecord, new: SlideRecord) -> None:
    """Two batches often number their slides alike, and the second must not replace the first."""
    if not old.source or old.source == new.source:
        return
    files, path = filesystem(old.source)
    if files.get_file_info(path).type != FileType.NotFound:
        raise InputError(
            f"slide {old.slide_id!r} was stored from {old.source!r}, and {new.source!r} would "
            "replace it. If they are two slides, give one another id; if not, move the first file "
            "away or run `store delete --slide`"
        )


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

    def note(self) -> None:
        if self.left_out:
            log.info(
                "left out %s, because a purge erased them or their patient; --readmit takes them",
                some_of(sorted(self.left_out)),
            )

    def commit(self) -> None:
        """Later jobs need no flag for the slides and patients that this one readmitted."""
        self._erased.remove(self._lifted)


class Slide(NamedTuple):
    record: SlideRecord
    vectors: NDArray[Any]
    coords: NDArray[np.int32]


@dataclass(frozen=True)
class Offer:
    """What a source holds. Its vectors are read only if the feature set lacks them."""

    recipe: Recipe
    records: list[SlideRecord]
    """Each with its number of tiles."""
    read: Callable[[SlideRecord], Slide]
    failed: list[SlideRecord] = field(default_factory=list)


def ingest(
    offer: Offer,
    features: FeatureSet,
    known: Mapping[str, SlideRecord],
    *,
    may_move: bool = False,
    admits: Callable[[SlideRecord], bool] = lambda _: True,
) -> IngestReport:
    """Bring a feature set up to date with a source. `may_move` is as for `needed`.

    `admits` is asked about a slide before it is read, and again once its content is known.
    """
    offer = replace(
        offer,
        records=list(filter(admits, offer.records)),
        failed=list(filter(admits, offer.failed)),
    )
    selection = needed(offer.records, known, outdated=outdated, may_move=may_move)
    if selection.moved:
        features.reassign(selection.moved, corrected=False)
    waiting, committed_at = [Staged(offer.failed, [])], time.monotonic()
    outcomes = list(offer.failed)

    def stage(records: list[SlideRecord]) -> Staged:
        read = (_tiles(offer, features, record) for record in records)
        return features.stage([tiles for tiles in read if admits(tiles.record)])

    with track("Importing", total=len(selection.todo), unit="slides") as meter, threads() as pool:
        for staged in pool.map(stage, _packs(selection.todo, offer.recipe.width)):
            waiting.append(staged)
            outcomes += staged.records
            meter.advance(len(staged.records))
            if time.monotonic() - committed_at > COMMIT_EVERY_S:
                features.commit(waiting)
                waiting, committed_at = [], time.monotonic()
    features.commit(waiting)
    features.refresh_indices()
    outcomes.sort(key=lambda record: record.slide_id)
    done = [record for record in outcomes if record.state == "done"]
    return IngestReport(
        features=[features.name],
        slides_done=len(done),
        slides_skipped=len(offer.records) - len(selection.todo),
        tiles=sum(record.tiles for record in done),
        no_tissue=[record.slide_id for record in outcomes if record.state == "no tissue"],
        failures=[
            Failure(slide_id=r.slide_id, reason=r.reason) for r in outcomes if r.state == "failed"
        ],
    )


def outdated(stored: SlideRecord, offered: SlideRecord) -> bool:
    return stored.stamp != offered.stamp or stored.mpp != offered.mpp


@contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its queue when the block fails or is interrupted."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def failed(record: SlideRecord, reason: object) -> SlideRecord:
    return record.model_copy(update={"state": "failed", "reason": str(reason), "tiles": 0})


def _packs(records: Sequence[SlideRecord], width: int) -> Iterator[list[SlideRecord]]:
    """Slides that share a fragment."""
    most_rows = min(FRAGMENT_ROWS, FRAGMENT_VALUES // width)
    pack: list[SlideRecord] = []
    rows = 0
    for record in records:
        if pack and rows + record.tiles > most_rows:
            yield pack
            pack, rows = [], 0
        pack.append(record)
        rows += record.tiles
    if pack:
        yield pack


def _tiles(offer: Offer, features: FeatureSet, record: SlideRecord) -> Tiles:
    try:
        slide = offer.read(record)
        tiles = features.tiles_of(*slide)
    except SlideError as error:
        nothing = np.empty(0, np.int32)
        return Tiles(failed(record, error), np.empty((0, 0)), nothing, nothing)
    if slide.record.digest or _is_telling(tiles.vectors):
        return tiles
    digest = hashlib.sha256(f"{tiles.record.digest}{record.slide_id}".encode()).hexdigest()[:32]
    return replace(tiles, record=tiles.record.model_copy(update={"digest": digest}))


def _is_telling(vectors: NDArray[np.floating]) -> bool:
    """Whether an equal bag would be a copy. Two patients may well share a few scores."""
    bits = vectors.ravel()[:4096].view(f"u{vectors.itemsize}")
    return len(np.unique(bits)) >= _TELLING_VALUES
