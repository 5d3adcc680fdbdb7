"""The verbs that look at a store: `list`, `status` and `verify`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen, verb
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import Failure, SlideRecord, vectors_of
from eigenslide.store.recipe import Recipe
from eigenslide.store.upkeep.settings import ListSettings, StatusSettings, VerifySettings

_BATCH_VALUES = 2**23


class SetSummary(Frozen):
    name: str
    patients: int
    slides: int
    tiles: int
    recipe: Recipe
    tags: list[str]


class Listing(Frozen):
    store: str
    sets: list[SetSummary]


class SetStatus(Frozen):
    name: str
    counts: dict[str, int]
    slides: list[SlideRecord]


class Status(Frozen):
    sets: list[SetStatus]


@verb(ListSettings)
def store_list(settings: ListSettings) -> Listing:
    """The feature sets, with their sizes, recipes and tags."""
    store, sets = FeatureStore.of(settings), []
    for features in map(store.open, store.names()):
        table = features.table()
        summary = SetSummary(
            name=features.name,
            patients=len(features.patients()),
            slides=len(features.inventory.slides(table)),
            tiles=table.count_rows(),
            recipe=features.recipe,
            tags=sorted(table.tags.list()),
        )
        sets.append(summary)
    return Listing(store=store.uri, sets=sets)


@verb(StatusSettings)
def store_status(settings: StatusSettings) -> Status:
    """Each slide as done, without tissue or failed, with the reason."""
    store, sets = FeatureStore.of(settings), []
    for features in store.open_each(settings.features):
        slides = (store.open(features.name, settings.tag) if settings.tag else features).slides()
        counts = {"done": 0, "no tissue": 0, "failed": 0} | Counter[str](r.state for r in slides)
        sets.append(SetStatus(name=features.name, counts=counts, slides=slides))
    return Status(sets=sets)


class VerifyReport(Frozen):
    features: list[str]
    slides: int
    tiles: int
    failures: list[Failure]


class _SlideRows:
    """What the rows say of one slide. It costs a bit for each tile."""

    def __init__(self) -> None:
        self.rows = self.not_finite = self.numbers = 0
        self.patients: set[str] = set()

    def add(self, rows: pa.Table) -> None:
        self.rows += len(rows)
        self.not_finite += len(rows) - pc.sum(rows["finite"]).as_py()
        self.patients.update(pc.unique(rows["patient_id"]).to_pylist())
        present = np.packbits(np.bincount(rows["tile"].to_numpy()) > 0, bitorder="little")
        self.numbers |= int.from_bytes(present.tobytes(), "little")

    def faults(self, record: SlideRecord | None) -> Iterator[str]:
        if record is None:
            yield "its rows have no record"
        elif self.rows != record.tiles:
            yield f"it has {self.rows:,} rows, and its record says {record.tiles:,}"
        elif self.patients != {record.patient_id}:
            yield f"not all its rows belong to patient {record.patient_id!r}"
        if repeated := self.rows - self.numbers.bit_count():
            yield f"{repeated:,} of its tiles are stored twice"
        if self.not_finite:
            yield f"{self.not_finite:,} of its vectors are not finite"


@verb(VerifySettings)
def store_verify(settings: VerifySettings) -> VerifyReport:
    """Read every row, and check counts, duplicates and finite values."""
    sets = FeatureStore.of(settings).open_each(settings.features)
    reports = [_verify(features) for features in sets]
    return VerifyReport(
        features=[features.name for features in sets],
        slides=sum(report.slides for report in reports),
        tiles=sum(report.tiles for report in reports),
        failures=[failure for report in reports for failure in report.failures],
    )


def _verify(features: FeatureSet) -> VerifyReport:
    table, seen = features.table(), defaultdict[str, _SlideRows](_SlideRows)
    batches = table.to_batches(
        columns=["slide_id", "patient_id", "tile", "vector"],
        batch_size=min(2**16, max(1, _BATCH_VALUES // features.recipe.width)),
    )
    with track(f"Verifying {features.name}", total=table.count_rows(), unit="tiles") as meter:
        for batch in filter(len, batches):
            rows = pa.table(batch)
            rows = rows.append_column("finite", [np.isfinite(vectors_of(rows)).all(axis=1)])
            runs, start = pc.run_end_encode(batch["slide_id"]), 0
            for slide_id, end in zip(
                runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True
            ):
                seen[slide_id].add(rows[start:end])
                start = end
            meter.advance(len(rows))
    records = features.inventory.slides(table)
    failures = [
        Failure(slide_id=slide_id, reason=f"in {features.name}, {'; '.join(faults)}")
        for slide_id in sorted(seen.keys() | records.keys())
        if (faults := list(seen[slide_id].faults(records.get(slide_id))))
    ]
    tiles = sum(each.rows for each in seen.values())
    return VerifyReport(
        features=[features.name], slides=len(records), tiles=tiles, failures=failures
    )
