import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.training.reproduce.image_table import unpack_images


def png(side=24):
    Image.new("RGB", (side, side)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.mark.slow
def test_learns_from_a_few_real_nuclei_and_scores_raw_tiles(real_data, ray_session, tmp_path):
    """Twelve images from each of 24 bags, with each positive bag's positive images first."""
    table = pq.read_table(real_data / "colon-nuclei.parquet").to_pandas()
    bags = table.sort_values("positive", ascending=False, kind="stable").groupby("bag")
    few = table.loc[bags.head(8).index.union(bags.tail(4).index)]
    chosen = few.groupby("bag").positive.any().reset_index().groupby("positive").head(12).bag
    few[few.bag.isin(chosen)].to_parquet(tmp_path / "few.parquet")
    where = {"workspace": tmp_path / "workspace"}
    result = eigenslide.reproduce_idh1(
        tmp_path / "few.parquet", folds=2, set={"pooling": "mean"}, bag_size="match", **where
    )
    (ours, *published), (tiles,) = (table.rows for table in result.tables)
    assert (ours["patch_px"], ours["architecture"], ours["published AUROC"]) == ("27", "A", None)
    assert ours["AUROC"] > 0.8
    assert tiles["all images"] > 0.65
    assert len(published) == 15
    assert all(row["AUROC"] is None for row in published)
    assert "unchecked" in " ".join(result.notes)
    assert "by image" in " ".join(result.notes)

    (manifest,) = where["workspace"].glob("images/*/manifest.csv")
    (name,) = eigenslide.FeatureStore(str(where["workspace"] / "store")).names()
    raw = eigenslide.predict("models:/idh1@champion", manifest, **where)
    stored = eigenslide.predict("models:/idh1@champion", features=name, **where)
    assert len(raw.predictions) == 24
    assert raw.predictions == stored.predictions


@pytest.mark.slow
def test_three_regions_are_stored_exactly_and_are_too_few(real_data, ray_session, tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text(
        "patient_id,idh1\nTCGA-06-0174,wt\nTCGA-26-1442,mutant\nTCGA-HT-7470,mutant\n"
    )
    regions = real_data / "glioma-regions"
    result = eigenslide.reproduce_idh1(
        regions, labels=labels, set={"patch_px": 256, "pooling": "max"}, workspace=tmp_path
    )
    assert "Too few patients" in result.notes[0]
    assert "1 'wt' and 2 'mutant'" in result.notes[0]
    assert [row["architecture"] for row in result.tables[0].rows] == ["C"]

    store = eigenslide.FeatureStore(str(tmp_path / "store"))
    (name,) = store.names()
    stored = store.open(name).bag("TCGA-06-0174").features
    assert stored.dtype == np.uint8
    image = Image.open(next(regions.glob("TCGA-06*"))).convert("RGB")
    np.testing.assert_array_equal(stored.reshape(1024, 1024, 3), image)
    with pytest.raises(InputError, match="holds pixels"):
        eigenslide.store_search(features=name, slide="any", x=0, y=0, workspace=tmp_path)


def test_an_impossible_pair_is_refused_before_anything_is_stored(tmp_path):
    columns = {"bag": ["a", "b"], "positive": [True, False], "png": [png(), png()]}
    pq.write_table(pa.table(columns), tmp_path / "images.parquet")
    with pytest.raises(InputError, match="C can't run on 24 px"):
        eigenslide.reproduce_idh1(
            tmp_path / "images.parquet", set={"architecture": "C"}, workspace=tmp_path
        )
    assert not list(tmp_path.rglob("*.lance"))


def test_a_bags_name_is_never_a_path(tmp_path):
    columns = {"png": [png()] * 3, "bag": ["../up", "007", "../up"], "positive": [0, 0, 1]}
    pq.write_table(pa.table(columns), tmp_path / "images.parquet")
    images = unpack_images(str(tmp_path / "images.parquet"), tmp_path / "out")
    assert list(images.positives.values()) == [[False, True], [False]]
    assert len(list(tmp_path.glob("out/*/bag*/*.png"))) == 3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"bag": [1], "png": [b""]}, "no column 'positive'"),
        ({"bag": [1], "positive": ["maybe"], "png": [b""]}, "can't read the images"),
        ({"bag": [1, None], "positive": [True, True], "png": [b"", b""]}, "empty cells"),
        ({"bag": [1], "positive": [True], "png": [b"text"]}, "is no tile"),
    ],
)
def test_a_wrong_table_is_explained(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "images.parquet")
    with pytest.raises(InputError, match=message):
        eigenslide.reproduce_idh1(tmp_path / "images.parquet", workspace=tmp_path)
