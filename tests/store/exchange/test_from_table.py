import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from eigenslide.core.errors import InputError
from eigenslide.store.exchange import tile_table

IDS = ["007", "7", "NA", "1e5", "O'Neil", "1234567890123456789"]


@pytest.fixture
def tiles():
    values = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float16).astype(float)
    return pd.DataFrame(values, columns=["f1", "f2", "f10"]).assign(patient_id=IDS * 4)


@pytest.fixture
def saved(tmp_path):
    def save(frame, name="tiles.csv", **options):
        writers = {"xlsx": frame.to_excel, "parquet": frame.to_parquet}
        write = writers.get(name.partition(".")[2], frame.to_csv)
        write(tmp_path / name, **{"index": False} | options)
        return tmp_path / name

    return save


@pytest.fixture(params=["small", "large"])
def either_reader(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(tile_table, "SMALL_BYTES", 300)


def assert_holds(features, tiles):
    assert features.patients() == sorted(IDS)
    for patient, rows in tiles.groupby("patient_id"):
        assert np.array_equal(features.bag(patient).features, rows[["f1", "f2", "f10"]])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t.csv", {"index": True}),
        ("t.csv.gz", {"sep": ";", "decimal": ","}),
        ("t.tsv", {"sep": "\t"}),
        ("t.xlsx", {}),
        ("t.parquet", {"index": True}),
    ],
)
def test_every_format_gives_the_same_bags(bring, saved, tiles, either_reader, name, options):
    table = tiles[["f10", "patient_id", "f2", "f1"]].assign(label=[0, 1] * 12, side="left")
    assert_holds(bring(saved(table, name, **options))[1], tiles)


def test_other_columns_of_the_same_width_are_refused(bring, saved, tiles):
    bring(saved(tiles))
    with pytest.raises(InputError, match="another recipe"):
        bring(saved(tiles.rename(columns={"f1": "area"})))


@pytest.mark.parametrize(
    "values", [[0.5, 1.5] * 12, range(100, 124), np.repeat(range(4), 6), [1] * 24], ids=str
)
def test_a_column_that_describes_the_patient_or_row_is_refused(bring, saved, tiles, values):
    path = saved(tiles.assign(msi=values))
    with pytest.raises(InputError, match="--ignore msi"):
        bring(path)
    assert_holds(bring(path, ignore="msi")[1], tiles)
    assert_holds(bring(path, "chosen", columns="f*")[1], tiles)
    assert bring(path, "all", columns="f*,msi")[1].recipe.width == 4


@pytest.mark.parametrize("cell", ["", "n/a", "1,234", "inf", "70000"])
def test_a_bad_cell_is_named_by_line(bring, saved, tiles, either_reader, cell, tmp_path):
    tiles = tiles.astype(object)
    tiles.loc[20, "f2"] = cell
    path = saved(tiles)
    path.write_text(path.read_text().replace("\n", "\n\n", 1))
    with pytest.raises(InputError, match="line 23: 'f2'"):
        bring(path)
    assert not (tmp_path / "store" / "set.lance").exists()


def test_a_column_that_half_precision_would_flatten_is_refused(bring, saved, tiles):
    with pytest.raises(InputError, match="'f2' differ too little"):
        bring(saved(tiles.assign(f2=tiles.f2 * 1e-9)))


def test_scores_keep_their_precision_and_only_long_equal_bags_are_copies(bring, saved):
    long = np.random.default_rng(0).random(20, np.float32)
    ids = ["a", "b", *"c" * 20, *"d" * 20]
    table = pd.DataFrame({"patient_id": ids, "probability": [0.5, 0.5, *long, *long]})
    _, features = bring(saved(table))
    assert features.recipe.holds == "probabilities"
    assert np.array_equal(features.bag("c").features[:, 0], long)
    a, b, c, d = (record.digest for record in features.slides())
    assert (a == b, c == d) == (False, True)
    with pytest.raises(InputError, match=r"line 2: .* not between 0 and 1"):
        bring(saved(table.assign(probability=table.probability * 100)))


def test_a_rerun_takes_only_changes(bring, saved, tiles):
    tiles = tiles.assign(slide_id=list("abcdef") * 4, x=range(24), y=5)
    _, first = bring(saved(tiles))
    tiles.loc[0, "f1"] = 9
    tiles.loc[tiles.slide_id == "b", "patient_id"] = "007"
    with pytest.raises(InputError, match="slide 'b' would move from patient '7' to '007'"):
        bring(saved(tiles))
    first.reassign({"b": "007"})
    report, features = bring(saved(tiles))
    assert (report.slides_done, report.slides_skipped) == (1, 5)
    bag = features.bag("007")
    assert (bag.slide_ids, bag.features[0, 0], list(bag.coords[1])) == (("a", "b"), 9, [6, 5])
    with pytest.raises(InputError, match="line 3 gives slide 'a'"):
        bring(saved(tiles.assign(slide_id="a", patient_id=IDS * 4)))


def test_the_stores_own_table_comes_back_in_order(bring, saved, tiles, tmp_path):
    rows = bring(saved(tiles))[1].table().to_table()
    parquet.write_table(rows.take(np.arange(24)[::-1]), tmp_path / "own.parquet")
    assert_holds(bring(tmp_path / "own.parquet", "again")[1], tiles)
    ragged = pa.table({"patient_id": ["a", "b"], "vector": [[1.0, 2.0], [1.0]]})
    parquet.write_table(ragged, tmp_path / "ragged.parquet")
    with pytest.raises(InputError, match="row 2"):
        bring(tmp_path / "ragged.parquet", "ragged")


def test_public_tables(bring, real_data, tmp_path):
    report, _ = bring(real_data / "crc-scores" / "resnet18.parquet", "scores")
    assert (report.slides_done, report.tiles) == (360, 192_312)
    musk = real_data / "classic-mil" / "musk1.csv"
    with pytest.raises(InputError, match="label,patient_id,f1,f2,…,f166"):
        bring(musk)
    header = ",".join(["label", "patient_id", *(f"f{n}" for n in range(1, 167))])
    (tmp_path / "musk.csv").write_text(f"{header}\n{musk.read_text()}")
    report, features = bring(tmp_path / "musk.csv")
    assert (report.slides_done, features.recipe.width) == (92, 166)
