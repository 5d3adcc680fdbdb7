import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from eigenslide.core.errors import InputError, JobError
from eigenslide.store import (
    FeatureSet,
    FeatureStore,
    Recipe,
    SlideRecord,
    TorchBags,
    adapters,
    bag_table,
    ray_bags,
)

pytestmark = pytest.mark.filterwarnings("ignore:lance is not fork-safe")


def add(features, slide_id, patient_id, tiles):
    random = np.random.default_rng(tiles)
    record = SlideRecord(slide_id=slide_id, patient_id=patient_id)
    features.add([(record, random.normal(size=(tiles, 4)), random.integers(0, 999, (tiles, 2)))])


@pytest.fixture
def features(tmp_path):
    features = FeatureStore(tmp_path).create("set", Recipe(width=4))
    for slide in [("a", "007", 3), ("b", "007", 2), ("c", "7", 1)]:
        add(features, *slide)
    return features


def assert_bags(rows, bags):
    assert sorted(row["patient_id"] for row in rows) == sorted(bags)
    for row in rows:
        assert np.array_equal(row["features"], bags[row["patient_id"]].features)
        assert np.array_equal(row["coords"], bags[row["patient_id"]].coords)


def bags_of(features):
    return {patient: features.bag(patient) for patient in features.patients()}


def test_the_table_has_a_row_for_each_patient(features):
    rows = bag_table(features).to_pylist()
    assert_bags(rows, bags_of(features))
    assert (rows[0]["slide_ids"], rows[0]["slide_index"]) == (["a", "b"], [0, 0, 0, 1, 1])
    with pytest.raises(InputError, match="'07'"):
        bag_table(features, ["7", "07"])


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_loader_workers_read_the_pinned_version(features, start):
    bags, dataset = bags_of(features), TorchBags(features)
    assert dataset[0]["features"].dtype == torch.float32
    add(features, "c", "7", 9)
    workers = 2 if start == "fork" else 1
    loader = DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=start, timeout=60
    )
    assert_bags(list(loader), bags)


def test_a_stuck_worker_says_what_to_do(features, monkeypatch):
    monkeypatch.setattr(adapters, "FORKED_READ_LIMIT_S", 0.1)
    monkeypatch.setattr(FeatureSet, "bag", lambda *_: threading.Event().wait())
    loader = DataLoader(TorchBags(features), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(JobError, match="spawn"):
        list(loader)


@pytest.mark.slow
def test_ray_reads_the_pinned_version(features, ray_session):
    bags, dataset = bags_of(features), ray_bags(features)
    add(features, "c", "7", 9)
    batch = dataset.take_batch(2)
    assert_bags([{name: batch[name][row] for name in batch} for row in range(2)], bags)
