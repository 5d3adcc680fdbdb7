import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import lance
import lancedb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eigenslide.core.errors import InputError, SlideError
from eigenslide.store import FeatureStore, Recipe, SlideRecord
from eigenslide.store.layout import Tiles
from eigenslide.store.recipe import Tiling

RECIPE = Recipe(width=4, imported={"layout": "test"})


def slide(slide_id, patient_id="p", tiles=3, value=1.0):
    vectors = np.full((tiles, 4), value) + np.arange(tiles)[:, None]
    coords = np.arange(2 * tiles).reshape(tiles, 2)
    return SlideRecord(slide_id=slide_id, patient_id=patient_id), vectors, coords


@pytest.fixture
def store(tmp_path):
    return FeatureStore(tmp_path / "store")


@pytest.fixture
def features(store):
    return store.create("set", RECIPE)


def test_a_bag_joins_a_patients_slides_in_order(features):
    features.add([slide("b", value=10), slide("other", "q")])
    features.add([slide("a", tiles=2)])
    bag = features.bag("p")
    assert bag.slide_ids == ("a", "b")
    assert bag.features.dtype == np.float16
    assert bag.features[:, 0].tolist() == [1, 2, 10, 11, 12]
    assert bag.coords[:, 1].tolist() == [1, 3, 1, 3, 5]
    assert features.patients() == ["p", "q"]


def test_plain_lancedb_sees_one_table_with_a_row_per_tile(store, features):
    features.add([slide("a"), slide("blank", tiles=0)])
    database = lancedb.connect(store.uri)
    assert database.list_tables().tables == ["set"]
    rows = database.open_table("set").to_arrow()
    assert rows["slide_id"].to_pylist() == ["a"] * 3
    assert {"patient_id", "x", "y", "vector"} < set(rows.column_names)


def test_a_slide_added_again_replaces_itself_and_spares_its_neighbours(features):
    features.add([slide("a"), slide("b", "q")])
    features.refresh_indices()
    features.add([slide("a", tiles=1, value=7)])
    assert features.bag("p").features[:, 0].tolist() == [7]
    assert {r.slide_id: r.tiles for r in features.slides()} == {"a": 1, "b": 3}
    features.add([slide("a", tiles=0)])
    assert [(r.slide_id, r.state) for r in features.slides()] == [("a", "no tissue"), ("b", "done")]
    assert features.table().count_rows() == 3


def test_runs_of_a_slide_make_one_record_and_one_ordered_bag(features):
    def run(numbers):
        record = SlideRecord(slide_id="a", patient_id="p", tiles=2, tiles_lost=3)
        vectors = np.repeat(np.float16(numbers)[:, None], 4, axis=1)
        return features.stage([Tiles(record, vectors, np.zeros((2, 2), int), np.array(numbers))])

    staged = [run([3, 4]), run([0, 1])]
    assert features.slides() == []
    features.commit(staged)
    assert [(r.tiles, r.tiles_lost) for r in features.slides()] == [(4, 1)]
    assert features.bag("p").features[:, 0].tolist() == [0, 1, 3, 4]


def test_racing_writers_leave_each_slide_once(store):
    def write(_):
        features = store.create("set", RECIPE)
        for number in range(6):
            features.add([slide(f"s{number}")])
        features.refresh_indices()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert store.open("set").table().count_rows() == 18


def test_a_reader_follows_other_writers_and_a_pin_does_not(store, features):
    features.add([slide("a")])
    pinned = pickle.loads(pickle.dumps(features.pin()))
    assert features.pin().tag == pinned.tag
    store.open("set").add([slide("b")])
    assert len(features.bag("p")) == 6
    assert len(pinned.bag("p")) == 3
    with pytest.raises(InputError, match="can't be changed"):
        pinned.add([slide("c")])


ids = st.text(st.characters(codec="utf-8"), min_size=1) | st.sampled_from(
    ["007", "7", "1e5", "NA", "O'Neil", "50%", "a\\", "a\\'", "x' OR '1'='1", '"', "--", "''"]
)


@given(st.lists(ids, min_size=2, max_size=4, unique=True))
def test_ids_stay_text(tmp_path_factory, names):
    features = FeatureStore(tmp_path_factory.mktemp("ids")).create("set", RECIPE)
    features.add([slide(name, name) for name in names])
    features.add([slide(names[0], names[0], tiles=1)])
    assert [features.bag(name).slide_ids for name in names] == [(name,) for name in names]
    assert features.table().count_rows() == 3 * len(names) - 2


@pytest.mark.parametrize("value", [np.nan, np.inf, 70_000])
def test_vectors_that_half_precision_cannot_hold_are_never_stored(features, value):
    with pytest.raises(SlideError, match="half precision"):
        features.add([slide("a", value=value)])
    assert features.slides() == []


def test_another_recipe_is_refused_by_its_difference(store):
    store.create("set", Recipe(width=4, tiling=Tiling()))
    with pytest.raises(InputError, match="tile_px is 224, not 256"):
        store.create("set", Recipe(width=4, tiling=Tiling(tile_px=256)))


def test_a_later_format_is_refused(store, features):
    table = lance.dataset(features.uri)
    assert json.loads(table.schema.metadata[b"eigenslide.format"]) == 1
    table.update_schema_metadata({"eigenslide.format": "2"})
    with pytest.raises(InputError, match="upgrade eigenslide"):
        store.open("set")


@pytest.mark.parametrize("name", ["../x", "a/b", "", "_eigenslide", "a b"])
def test_a_name_cannot_leave_the_store(store, name):
    with pytest.raises(InputError, match="can't name a feature set"):
        store.create(name, RECIPE)


def test_reassigning_keeps_the_vectors(features):
    features.add([slide("a"), slide("b", value=5), slide("blank", tiles=0)])
    features.reassign({"b": "q", "blank": "q"})
    assert features.bag("q").features[:, 0].tolist() == [5, 6, 7]
    assert [r.patient_id for r in features.slides()] == ["p", "q", "q"]


def test_derived_arrays_follow_the_slides_content(features):
    features.add([slide("a")])
    features.derived.put("mean", ["a"], np.arange(3))
    assert features.derived.get("mean", ["a"]).tolist() == [0, 1, 2]
    features.add([slide("a", value=2)])
    assert features.derived.get("mean", ["a"]) is None


def test_a_store_on_s3(s3):
    store = FeatureStore(f"{s3}/store")
    store.create("set", RECIPE).add([slide("a"), slide("blank", tiles=0)])
    features = store.open("set").pin()
    assert len(features.bag("p")) == 3
    assert [r.state for r in features.slides()] == ["done", "no tissue"]
