import lance
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eigenslide.store import FeatureStore, Recipe, SlideRecord, layout
from eigenslide.store.upkeep.clean import rewrite_thinned

SIZES = {"a": 9000, "b": 1, "c": 300}


def stored(uri, width):
    """Slide `a` spans two pages, and `c` comes in two runs, the later of them first."""
    rng = np.random.default_rng(0)
    vectors = {name: rng.random((n, width), "f4").astype("f2") for name, n in SIZES.items()}
    features = FeatureStore(uri).create("set", Recipe(width=width, imported={}))

    def run(name, rows):
        numbers = np.arange(SIZES[name])[rows]
        lost = SIZES[name] - len(numbers)
        record = SlideRecord(slide_id=name, patient_id="p", tiles=len(numbers), tiles_lost=lost)
        return layout.Tiles(record, vectors[name][rows], np.c_[numbers, -numbers], numbers)

    runs = [run("c", slice(100, None)), run("b", slice(None)), run("a", slice(None))]
    features.commit([features.stage(runs), features.stage([run("c", slice(100))])])
    return features, vectors


@pytest.fixture(scope="module", params=[8, 512], ids=["narrow", "wide"])
def local(request, tmp_path_factory):
    return stored(tmp_path_factory.mktemp("store"), request.param)


def assert_bag(features, vectors, names):
    bag = features.bag("p")
    np.testing.assert_array_equal(bag.features, np.concatenate([vectors[name] for name in names]))
    assert bag.coords[:, 0].tolist() == [n for name in names for n in range(SIZES[name])]
    assert np.bincount(bag.slide_index).tolist() == [SIZES[name] for name in names]


def test_a_bag_comes_in_order_without_a_query(local, monkeypatch):
    monkeypatch.delattr(type(local[0]), "_rows")
    assert_bag(*local, "abc")


@given(st.sets(st.integers(0, sum(SIZES.values()) - 1), max_size=40))
def test_any_tiles_can_be_taken_alone(local, places):
    (features, vectors), places = local, np.array(sorted(places), int)
    located, _ = features.locate(list(SIZES))
    np.testing.assert_array_equal(located.take(places), np.vstack([*vectors.values()])[places])


def test_rows_that_a_deletion_or_compaction_shifted_are_still_found(tmp_path):
    features, vectors = stored(tmp_path, 512)
    features.delete({"b"})
    assert features.locate(["a"])
    assert_bag(features, vectors, "ac")
    rewrite_thinned(features.table(), deleted_share=0)
    assert features.locate(["a", "c"])
    assert_bag(features, vectors, "ac")


def test_a_run_that_lies_in_two_files_is_found_by_a_query(tmp_path):
    features, vectors = stored(tmp_path, 8)
    rows = features.table().to_table()
    lance.write_dataset(rows, features.uri, mode="overwrite", max_rows_per_file=5000)
    assert features.locate(["a"]) is None
    assert_bag(features, vectors, "abc")


def test_tiles_are_taken_from_s3(s3):
    features, vectors = stored(f"{s3}/store", 128)
    assert_bag(features, vectors, "abc")
    taken = features.locate(["a"])[0].take(np.array([5, 8999]))
    np.testing.assert_array_equal(taken, vectors["a"][[5, 8999]])
