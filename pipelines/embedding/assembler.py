"""The driver's side: collecting receipts, and committing slides once they are whole."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from eigenslide.pipelines.embedding.work import Part, Receipt, check_losses, failed
from eigenslide.store.errors import SlideError
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.layout import whole_slide
from eigenslide.store.records import SlideRecord

# Each commit rewrites the table's manifest, so slides are committed in batches.
COMMIT_EVERY_S = 3


class Assembler:
    def __init__(self, sets: Sequence[FeatureSet]) -> None:
        self.outcomes: dict[str, SlideRecord] = {}
        self.seconds: Counter[str] = Counter()
        self.first_tile_at: float | None = None
        self.tiles_read = 0
        self._sets = sets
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
        if time.time() - self.committed_at > COMMIT_EVERY_S:
            self.commit()

    def settle(self, record: SlideRecord) -> None:
        """Record a slide that gives no rows."""
        if record.slide_id not in self.outcomes:
            self._parts.pop(record.slide_id, None)
            self._finish([record], [Staged([record], [])] * len(self._sets))

    def commit(self) -> None:
        started = time.time()
        ready, self._ready = self._ready, []
        for number, features in enumerate(self._sets if ready else ()):
            features.commit([staged[number] for staged in ready])
        self.committed_at = time.time()
        self.seconds.update({"writing": self.committed_at - started})

    def expected_tiles(self, slides: int) -> float:
        """The job's tiles, taking the slides not yet heard of to be like the rest."""
        return sum(self._planned.values()) * slides / max(len(self._planned), 1)

    def _add_part(self, part: Part) -> None:
        slide_id = part.staged[0].records[0].slide_id
        if slide_id in self.outcomes:
            return
        self._planned[slide_id] = part.slide_tiles
        self._parts[slide_id][part.first] = part
        if sum(each.planned for each in self._parts[slide_id].values()) < part.slide_tiles:
            return
        parts = self._parts.pop(slide_id).values()
        record = whole_slide([each.staged[0].records[0] for each in parts])
        try:
            check_losses(record)
        except SlideError as error:
            self.settle(failed(record, str(error)))
        else:
            self._finish([record], *(each.staged for each in parts))

    def _finish(self, records: Sequence[SlideRecord], *staged: list[Staged]) -> None:
        # A retried task can answer twice. In a later commit, the second answer replaces the first.
        if any(record.slide_id in self.outcomes for record in records):
            self.commit()
        for record in records:
            self.outcomes[record.slide_id] = record
            self._planned[record.slide_id] = record.tiles + record.tiles_lost
        self._ready.extend(staged)
