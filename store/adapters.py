"""Bags for other frameworks: Arrow, torch and Ray Data."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, JobError, some_of
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import Bag, vector_dtype

if TYPE_CHECKING:
    import ray.data

FORKED_READ_LIMIT_S = 300
_RAY_BLOCKS = 1000


def bag_table(features: FeatureSet, patients: Iterable[str] | None = None) -> pa.Table:
    """A row for each patient, in memory: `patient_id`, `features`, `coords` and their slides."""
    recipe = features.recipe
    vector = pa.list_(pa.from_numpy_dtype(vector_dtype(recipe)), recipe.width)
    schema = pa.schema(
        {
            "patient_id": pa.string(),
            "features": pa.large_list(vector),
            "coords": pa.large_list(pa.list_(pa.int32(), 2)),
            "slide_ids": pa.list_(pa.string()),
            "slide_index": pa.large_list(pa.int32()),
        }
    )
    rows = []
    for patient_id in _chosen(features, patients):
        bag = features.bag(patient_id)
        vectors, coords, slide_index = map(_one_cell, (bag.features, bag.coords, bag.slide_index))
        cells = [[patient_id], vectors, coords, [bag.slide_ids], slide_index]
        rows.append(pa.record_batch(cells, schema=schema))
    return pa.Table.from_batches(rows, schema)


class TorchBags:
    """A map-style torch dataset of bags, which pins the set's current version.

    An item has `patient_id`, `features` (N, D) in single precision, and `coords` (N, 2).
    """

    def __init__(self, features: FeatureSet, patients: Iterable[str] | None = None) -> None:
        pinned = features.pin()
        self.patients = _chosen(pinned, patients)
        self._address = pinned.store_uri, pinned.name, pinned.tag
        # A forked worker must neither use nor close its parent's connections.
        self._by_process = {os.getpid(): pinned}
        self._made_in = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_process": {}}

    def __len__(self) -> int:
        return len(self.patients)

    def __getitem__(self, index: int) -> dict[str, Any]:
        import torch

        patient_id = self.patients[index]
        in_worker = os.getpid() != self._made_in
        bag = self._read_in_time(patient_id) if in_worker else self._read(patient_id)
        return {
            "patient_id": patient_id,
            "features": torch.tensor(bag.features, dtype=torch.float32),
            "coords": torch.tensor(bag.coords),
        }

    def _read(self, patient_id: str) -> Bag:
        if (process := os.getpid()) not in self._by_process:
            self._by_process[process] = FeatureSet(*self._address)
        return self._by_process[process].bag(patient_id)

    def _read_in_time(self, patient_id: str) -> Bag:
        """Lance restarts its threads after a fork, but a lock that one of them held stays held."""
        result: Future[Bag] = Future()

        def read() -> None:
            try:
                result.set_result(self._read(patient_id))
            except BaseException as error:  # A panic in Lance is not an Exception.
                result.set_exception(error)

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        reader.join(FORKED_READ_LIMIT_S)
        if not result.done():
            raise JobError(
                f"a loader worker waited {FORKED_READ_LIMIT_S} s for the bag of {patient_id!r}. "
                "If the storage is well, pass multiprocessing_context='spawn' to the DataLoader"
            )
        return result.result()


# Quoted, so that the signature can be inspected before Ray is imported.
def ray_bags(features: FeatureSet, patients: Iterable[str] | None = None) -> "ray.data.Dataset":  # noqa: UP037
    """A row for each patient, with `patient_id`, `features` and `coords`.

    It pins the set's current version, and workers read each bag when it is asked for.
    """
    import ray.data

    # Ray Data would start a Ray of its own, which listens on every interface and calls home.
    if not ray.is_initialized():
        raise InputError(
            "Ray is not running; call ray.init(), or use `with eigenslide.pipelines.runtime.cluster"
            ".connected():`"
        )
    pinned = features.pin()
    ids = [{"patient_id": patient_id} for patient_id in _chosen(pinned, patients)]

    def read(row: dict[str, Any]) -> dict[str, Any]:
        bag = pinned.bag(row["patient_id"])
        return {**row, "features": bag.features, "coords": bag.coords}

    return ray.data.from_items(ids, override_num_blocks=_RAY_BLOCKS).map(read)


def _chosen(features: FeatureSet, patients: Iterable[str] | None) -> list[str]:
    stored = features.patients()
    chosen = stored if patients is None else list(patients)
    if missing := set(chosen).difference(stored):
        raise InputError(
            f"feature set {features.name!r} has no tiles of {some_of(sorted(missing))}"
        )
    return chosen


def _one_cell(array: NDArray[Any]) -> pa.Array:
    values = pa.array(np.ravel(array))
    if array.ndim == 2:
        values = pa.FixedSizeListArray.from_arrays(values, array.shape[1])
    return pa.LargeListArray.from_arrays([0, len(array)], values)
