"""Finding the tiles whose vectors are most like a given one."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from lance.commit import CommitConflictError
from numpy.typing import NDArray

from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import one_of

INDEX = "vector"
# Below this many values, comparing with every tile is quick, and exact.
MIN_INDEXED_VALUES = 2**21
PROBED_PARTITIONS = 24
REFINE_FACTOR = 3

log = logging.getLogger(__name__)


class Match(Frozen):
    slide_id: str
    patient_id: str
    x: int
    y: int
    file: str | None
    similarity: float
    """The cosine between the two vectors."""


def similar_tiles(
    features: FeatureSet,
    vector: NDArray[np.floating],
    *,
    top: int = 10,
    only_patients: Sequence[str] = (),
    only_slides: Sequence[str] = (),
    not_patients: Sequence[str] = (),
) -> list[Match]:
    """The `top` most similar tiles among those that pass the filters, best first."""
    if vector.shape != (features.recipe.width,):
        raise InputError(f"the query has shape {vector.shape}, not ({features.recipe.width},)")
    within = [one_of("patient_id", only_patients)] if only_patients else []
    within += [one_of("slide_id", only_slides)] if only_slides else []
    outside = [f"NOT ({one_of('patient_id', not_patients)})"] if not_patients else []
    nearest = {
        "column": "vector",
        "q": vector.astype(np.float32),
        "k": top,
        "metric": "cosine",
        "minimum_nprobes": PROBED_PARTITIONS,
        "refine_factor": REFINE_FACTOR,
        # A few slides' best tiles may lie in any partition, so those are compared one by one.
        "use_index": not within,
    }
    rows = features.table().to_table(
        columns=["slide_id", "patient_id", "x", "y", "file", "_distance"],
        nearest=nearest,
        filter=" AND ".join([*within, *outside]) or None,
        prefilter=True,
    )
    return [Match(similarity=1 - row.pop("_distance"), **row) for row in rows.to_pylist()]


def stored_vector(features: FeatureSet, slide_id: str, x: int, y: int) -> NDArray[np.floating]:
    """The vector of the tile that holds the point (x, y), or that has it as its corner."""
    record = features.inventory.slides(features.table()).get(slide_id)
    if record is None:
        raise InputError(f"feature set {features.name!r} has no tiles of slide {slide_id!r}")
    side = math.ceil(record.tile_level0 or 1)
    around = f"x <= {x:d} AND x > {x - side:d} AND y <= {y:d} AND y > {y - side:d}"
    rows = features.table().to_table(
        columns=["x", "y", "vector"], filter=f"{one_of('slide_id', [slide_id])} AND {around}"
    )
    if not rows:
        raise InputError(f"slide {slide_id!r} has no stored tile at x={x}, y={y}")
    last = rows.sort_by([("x", "descending"), ("y", "descending")])["vector"][0]
    return np.asarray(last.values)


def ensure_index(features: FeatureSet) -> None:
    """Index a large set's vectors, once. Later jobs add their own rows to the index."""
    table = features.table()
    rows = table.count_rows()
    if rows * features.recipe.width < MIN_INDEXED_VALUES:
        return
    if INDEX not in {index.name for index in table.describe_indices()}:
        log.info("indexing %s vectors for search; later searches skip this", f"{rows:,}")
        with suppress(CommitConflictError):
            partitions = max(1, round(math.sqrt(rows) / 2))
            table.create_index("vector", "IVF_SQ", INDEX, "cosine", num_partitions=partitions)
