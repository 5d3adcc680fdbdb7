"""The driver's side: collecting receipts, and committing slides once they are whole."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from eigenslide.pipelines.embedding.blame import blame
from eigenslide.pipelines.embedding.work import Part, Receipt, check_losses
from eigenslide.store.errors import SlideError
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.layout import whole_slide
from eigenslide.store.records import SlideRecord

# Each commit rewrites the table's manifest, so slides are committed in batches, and the larger
# the manifest, the larger the batch.
COMMIT_EVERY_S = 3
PAUSE_PER_COMMIT_SECOND = 10


class Assembler:
    def __init__(self, sets: Sequence[FeatureSet]) -> None:
        self.outcomes: dict[str, SlideRecord] = {}
        self.seconds: Counter[str] = Counter()
        self.first_tile_at: float | None = None
        self.tiles_read = 0
        self.store_failed = False
        self._sets = sets
        self._pause_s: float = COMMIT_EVERY_S
        self._planned_tiles = 0
        self._planned: dict[str, int] = {}
        self._parts: defaultdict[str, dict[int, Part]] = defaultdict(dict)
        self._ready: list[list[Staged]] = []
        self.committed_at = time.time()

    def receive(self, receipt: Receipt) -> None:
        self.seconds.update(receipt.seconds)
        self.first_tile_at = self.first_tile_at or receipt.first_tile_at
        for record in receipt.settled:
            self.settle(record)
        for staged in receipt.whole:
            self.tiles_read += sum(r.tiles + r.tiles_lost for r in staged[0].records)
            self._finish(staged[0].records, staged)
        for part in receipt.parts:
            self.tiles_read += part.planned
            self._add_part(part)
        self.commit_if_due()

    def settle(self, record: SlideRecord) -> None:
        """Record a slide that gives no rows."""
        if record.slide_id not in self.outcomes:
            self._parts.pop(record.slide_id, None)
            self._finish([record], [Staged([record], [])] * len(self._sets))

    def commit_if_due(self) -> None:
        if time.time() - self.committed_at > self._pause_s:
            self.commit()

    def commit(self) -> None:
        if not self._ready:
            return
        started = time.time()
        try:
            for number, features in enumerate(self._sets):
                features.commit([staged[number] for staged in self._ready])
        except Exception:
            self.store_failed = True
            raise
        self._ready, self.committed_at = [], time.time()
        took_s = self.committed_at - started
        self._pause_s = max(COMMIT_EVERY_S, PAUSE_PER_COMMIT_SECOND * took_s)
        self.seconds.update({"writing": took_s})

    def expected_tiles(self, slides: int) -> float:
        """The job's tiles, taking the slides not yet heard of to be like the rest."""
        return self._planned_tiles * slides / max(len(self._planned), 1)

    def _expect(self, slide_id: str, tiles: int) -> None:
        self._planned_tiles += tiles - self._planned.get(slide_id, 0)
        self._planned[slide_id] = tiles

    def _add_part(self, part: Part) -> None:
        slide_id = part.staged[0].records[0].slide_id
        if slide_id in self.outcomes:
            return
        self._expect(slide_id, part.slide_tiles)
        self._parts[slide_id][part.first] = part
        if sum(each.planned for each in self._parts[slide_id].values()) < part.slide_tiles:
            return
        parts = self._parts.pop(slide_id).values()
        record = whole_slide([each.staged[0].records[0] for each in parts])
        try:
            check_losses(record)
        except SlideError as error:
            self.settle(blame(record, error))
        else:
            self._finish([record], *(each.staged for each in parts))

    def _finish(self, records: Sequence[SlideRecord], *staged: list[Staged]) -> None:
        # A retried task can answer twice. In a later commit, the second answer replaces the first.
        if any(record.slide_id in self.outcomes for record in records):
            self.commit()
        for record in records:
            self.outcomes[record.slide_id] = record
            self._expect(record.slide_id, record.tiles + record.tiles_lost)
        self._ready.extend(staged)
