"""Writing imported slides to a feature set, several at once and in bounded memory."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eigenslide.store.errors import SlideError
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.layout import Tiles
from eigenslide.store.progress import track
from eigenslide.store.recipe import Recipe
from eigenslide.store.records import Failure, IngestReport, SlideRecord
from eigenslide.store.selection import needed

THREADS = 4
FRAGMENT_VALUES = 2**25
"""64 MB in half precision."""
FRAGMENT_ROWS = 2**17
"""With narrow vectors it is the ids that fill memory."""
COMMIT_EVERY_S = 10

_TELLING_VALUES = 8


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
