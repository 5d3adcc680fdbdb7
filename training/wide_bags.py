"""Reading a part or a function of each vector, without holding the whole vectors."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from eigenslide.store import layout
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.records import Bag
from eigenslide.training.aggregators.bags import Array

_BATCH_VALUES = 2**23
_BUFFER_BYTES = 2**27


def narrowed_bag(
    features: FeatureSet, slide_ids: Iterable[str], narrow: Callable[[Array], Array]
) -> Bag:
    """The slides' bag, with `narrow` applied to its (n, width) vectors a batch at a time."""
    wanted, parts = set(slide_ids), []
    scanner = features.table().scanner(
        columns=layout.BAG_COLUMNS,
        filter=layout.one_of("slide_id", wanted),
        batch_size=max(1, _BATCH_VALUES // features.recipe.width),
        batch_readahead=2,
        io_buffer_size=_BUFFER_BYTES,
    )
    for batch in filter(len, scanner.to_batches()):
        rows = pa.Table.from_batches([batch])
        values = np.ascontiguousarray(narrow(layout.vectors_of(rows)))
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        parts.append(rows.drop_columns("vector").append_column("vector", vectors))
    if missing := wanted.difference(*(part["slide_id"].unique().to_pylist() for part in parts)):
        raise InputError(f"feature set {features.name!r} has no tiles of {some_of(missing)}")
    return layout.bag_of(pa.concat_tables(parts))
