"""The store's format: a Lance table for each feature set, with a row for each tile.

A slide's record rides in the `slide` column of the first row of each run of its tiles. It is
therefore committed, versioned and deleted with those tiles, and can never disagree with them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, SlideError
from eigenslide.core.settings import Frozen
from eigenslide.store.recipe import Recipe

FORMAT_VERSION = 1
SIDE_FOLDER = "_eigenslide"
"""Holds what is not a feature set, where LanceDB doesn't take it for a table."""

BAG_COLUMNS = ["slide_id", "tile", "x", "y", "vector"]

_HALF_EXPONENT = 0x7C00
_FORMAT_KEY, _RECIPE_KEY = b"eigenslide.format", b"eigenslide.recipe"


class SlideRecord(Frozen):
    """One slide's outcome in one feature set."""

    slide_id: str
    patient_id: str
    patient_corrected: bool = False
    """The patient was set in the store, and outranks what the source's name or manifest says."""
    state: Literal["done", "no tissue", "failed"] = "done"
    reason: str = ""
    source: str = ""
    stamp: str = ""
    """Changes whenever the source may have: its size, its time and the overrides applied to it."""
    digest: str = ""
    """A hash of the source's content. Two slides with one digest are copies."""
    tiles: int = 0
    tiles_lost: int = 0
    tile_level0: float | None = None
    """A tile's side in level-0 pixels. None when the coordinates are not places on a slide."""
    mpp: float | None = None
    mpp_filled_in: bool = False
    """The file gave no usable pixel size, and `--slide-mpp` stood in."""
    size_level0: tuple[int, int] | None = None
    origin_level0: tuple[int, int] = (0, 0)
    """The corner of the scanned area, from which QuPath counts."""
    quality: dict[str, float] = {}
    backend: str = ""

    def as_failed(self, reason: object) -> Self:
        change = {"state": "failed", "reason": str(reason), "tiles": 0, "tiles_lost": 0}
        return self.model_copy(update=change)


@dataclass(frozen=True)
class Bag:
    """All tiles of one patient or slide, ordered by slide and then by tile."""

    features: NDArray[np.floating]
    """(N, D). Half precision, single for tile probabilities, or uint8 for pixels."""
    coords: NDArray[np.int32]
    """(N, 2): x and y of each top-left corner, in level-0 pixels."""
    slide_ids: tuple[str, ...]
    slide_index: NDArray[np.int32]
    """(N,): each tile's place in `slide_ids`."""

    def __len__(self) -> int:
        return len(self.features)


class Failure(Frozen):
    slide_id: str
    reason: str


class IngestReport(Frozen):
    """What `embed` or `import` did."""

    features: list[str]
    slides_done: int = 0
    slides_skipped: int = 0
    tiles: int = 0
    no_tissue: list[str] = []
    failures: list[Failure] = []
    erased: list[str] = []
    """The slides that were left out because a purge erased them or their patient."""

    @classmethod
    def of(cls, outcomes: Iterable[SlideRecord], *, features: list[str], skipped: int) -> Self:
        records = sorted(outcomes, key=lambda record: record.slide_id)
        done = [record for record in records if record.state == "done"]
        failed = [record for record in records if record.state == "failed"]
        return cls(
            features=features,
            slides_done=len(done),
            slides_skipped=skipped,
            tiles=sum(record.tiles for record in done),
            no_tissue=[record.slide_id for record in records if record.state == "no tissue"],
            failures=[Failure(slide_id=r.slide_id, reason=r.reason) for r in failed],
        )


@dataclass(frozen=True)
class Tiles:
    """A slide's tiles, or one run of them, on their way into the store."""

    record: SlideRecord
    """Its `tiles` counts these rows, and its `tiles_lost` all other tiles planned for the slide."""
    vectors: NDArray[np.floating]
    coords: NDArray[np.integer]
    numbers: NDArray[np.integer]
    """Each tile's place in the slide's order."""
    files: Sequence[str] | None = None
    """The image that each pre-cut tile came from."""


def vector_dtype(recipe: Recipe) -> type[Any]:
    if recipe.holds == "pixels":
        return np.uint8
    # Half precision would move probabilities across thresholds and the edges of histogram bins.
    return np.float32 if recipe.holds == "probabilities" else np.float16


def storable(vectors: NDArray[np.floating], recipe: Recipe) -> NDArray[np.floating]:
    """The vectors in the store's precision. What would not survive it is refused."""
    if vectors.ndim != 2 or vectors.shape[1] != recipe.width:
        raise SlideError(f"its vectors have shape {vectors.shape}, not (tiles, {recipe.width})")
    with np.errstate(over="ignore", invalid="ignore"):
        stored: NDArray[np.floating] = vectors.astype(vector_dtype(recipe), copy=False)
    if recipe.holds == "pixels" and not np.array_equal(stored, vectors):
        raise SlideError("its pixels are not all whole numbers from 0 to 255")
    if not _all_finite(stored):
        raise SlideError("its vectors hold NaN, or values beyond half precision (±65,504)")
    return stored


def _all_finite(values: NDArray[Any]) -> bool:
    if values.dtype != np.float16:
        return bool(np.isfinite(values).all())
    # NumPy tests halves one at a time, and their bits many at once.
    return bool((values.view(np.uint16) & _HALF_EXPONENT).max(initial=0) < _HALF_EXPONENT)


def schema_of(recipe: Recipe) -> pa.Schema:
    return pa.schema(
        {
            "slide_id": pa.string(),
            "patient_id": pa.string(),
            "x": pa.int32(),
            "y": pa.int32(),
            "vector": pa.list_(pa.from_numpy_dtype(vector_dtype(recipe)), recipe.width),
            "tile": pa.int32(),
            "file": pa.string(),
            "slide": pa.string(),
        },
        metadata={_FORMAT_KEY: str(FORMAT_VERSION), _RECIPE_KEY: recipe.model_dump_json()},
    )


def recipe_of(schema: pa.Schema, name: str) -> Recipe:
    metadata = schema.metadata
    if not states_recipe(schema):
        raise InputError(f"the table {name!r} was not written by eigenslide; choose another name")
    if (version := int(metadata[_FORMAT_KEY])) > FORMAT_VERSION:
        raise InputError(
            f"feature set {name!r} has format {version}, and this eigenslide reads up to "
            f"{FORMAT_VERSION}; upgrade eigenslide"
        )
    return Recipe.model_validate_json(metadata.get(_RECIPE_KEY, b""))


def states_recipe(schema: pa.Schema) -> bool:
    return _FORMAT_KEY in (schema.metadata or {})


def rows_of(tiles: Tiles, recipe: Recipe) -> pa.RecordBatch:
    count, record = len(tiles.vectors), tiles.record
    absent = pa.nulls(count, pa.string())
    return pa.record_batch(
        [
            pa.repeat(record.slide_id, count),
            pa.repeat(record.patient_id, count),
            pa.array(tiles.coords[:, 0], pa.int32()),
            pa.array(tiles.coords[:, 1], pa.int32()),
            pa.FixedSizeListArray.from_arrays(pa.array(tiles.vectors.ravel()), recipe.width),
            pa.array(tiles.numbers, pa.int32()),
            absent if tiles.files is None else pa.array(tiles.files, pa.string()),
            pa.concat_arrays(
                [pa.array([record.model_dump_json(exclude_defaults=True)]), absent[1:]]
            ),
        ],
        schema=schema_of(recipe),
    )


def whole_slide(runs: Sequence[SlideRecord]) -> SlideRecord:
    """The record of a slide, from the records of its runs."""
    if len(runs) == 1:
        return runs[0]
    tiles, planned = sum(run.tiles for run in runs), runs[0].tiles + runs[0].tiles_lost
    return runs[0].model_copy(update={"tiles": tiles, "tiles_lost": planned - tiles})


def regrouped(records: Iterable[SlideRecord], patient_of: Mapping[str, str]) -> list[SlideRecord]:
    """The slides under the patients given by slide id, unless corrected in the store."""
    return [
        record.model_copy(update={"patient_id": patient_of[record.slide_id]})
        if record.slide_id in patient_of and not record.patient_corrected
        else record
        for record in records
    ]


def vectors_of(rows: pa.Table) -> NDArray[np.floating]:
    column = rows["vector"]
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    vectors: NDArray[np.floating] = values.flatten().to_numpy()
    return vectors.reshape(len(rows), column.type.list_size)


def coords_of(rows: pa.Table) -> NDArray[np.int32]:
    return np.column_stack([rows["x"].to_numpy(), rows["y"].to_numpy()])


def tiles_in(rows: pa.Table, record: SlideRecord) -> Tiles:
    files = None if rows["file"].null_count else rows["file"].to_pylist()
    return Tiles(record, vectors_of(rows), coords_of(rows), rows["tile"].to_numpy(), files)


def bag_of(rows: pa.Table) -> Bag:
    """Rows in a fixed order, whichever order their workers finished in."""
    slide_ids = sorted(pc.unique(rows["slide_id"]).to_pylist())
    slide_index = pc.index_in(rows["slide_id"], pa.array(slide_ids, pa.string())).to_numpy()
    features, coords = vectors_of(rows), coords_of(rows)
    place = slide_index.astype(np.int64) << 32 | rows["tile"].to_numpy()
    if (np.diff(place) < 0).any():
        order = np.argsort(place)
        features, coords, slide_index = features[order], coords[order], slide_index[order]
    return Bag(features, coords, tuple(slide_ids), slide_index)


def one_of(column: str, values: Iterable[str]) -> str:
    """A filter that matches these ids as text, whatever characters they hold."""
    literals = ", ".join("'" + value.replace("'", "''") + "'" for value in values)
    return f"{column} IN ({literals})"
