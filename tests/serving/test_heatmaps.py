import csv
import json
from pathlib import Path

import numpy as np
import pytest
from browser import opened
from http_servers import local_client
from PIL import Image
from slide_files import write_tiff

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.pipelines.pictures import slide_picture
from eigenslide.serving.heatmaps import geojson, overlay_png
from eigenslide.store import SlideRecord
from eigenslide.training.model.predictor import ScoredSlide


@pytest.mark.parametrize(
    "family",
    [
        "mean",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("anchored", "abmil", "mag")),
    ],
)
def test_the_hottest_tiles_lie_on_the_planted_signal(lab, family, tmp_path):
    result = eigenslide.heatmap(lab.model(family), patient="s05", out=tmp_path, workspace=lab.root)
    files, (lesion,) = result.heatmaps[0].files, lab.planted["s05"]
    with Path(files["csv"]).open() as file:
        hottest = [(int(row["x"]), int(row["y"])) for row in csv.DictReader(file)][:6]
    for x, y in hottest:
        assert lesion.x <= x < lesion.x + lesion.width
        assert lesion.y <= y < lesion.y + lesion.height
    tiles = json.loads(Path(files["geojson"]).read_text())["features"]
    best = max(tiles, key=lambda tile: tile["properties"]["measurements"]["score"])
    assert best["properties"]["objectType"] == "tile"
    assert np.ptp(best["geometry"]["coordinates"][0], axis=0).tolist() == [224, 224]
    dark = np.asarray(Image.open(files["top_tiles"]))[:224, :224].mean()
    assert dark < np.asarray(Image.open(files["png"]))[:50, :50].mean() - 80


@pytest.mark.parametrize("family", ["mean", pytest.param("idh1", marks=pytest.mark.slow)])
def test_the_server_draws_what_the_command_does(lab, family, tmp_path):
    model, where = lab.model(family), {"workspace": lab.root}
    (drawn,) = eigenslide.heatmap(model, slide="s02", out=tmp_path, **where).heatmaps
    with local_client(model, **where) as client:
        for kind in ("png", "geojson"):
            served = client.post("/v1/heatmap", json={"slide_id": "s02", "format": kind})
            assert served.content == Path(drawn.files[kind]).read_bytes()
    with pytest.raises(InputError, match="no patient 'nobody'"):
        eigenslide.heatmap(model, patient="nobody", **where)
    with pytest.raises(InputError, match="no class 'x'"):
        eigenslide.heatmap(model, class_name="x", **where)


def test_a_long_slide_at_an_odd_scale_is_in_register_in_all_four_corners(tmp_path):
    width, height, side = 6011, 2503, 443
    corners = np.array([(x, y) for x in (0, 12 * 444) for y in (0, 4 * 444)])
    pixels = np.full((height, width, 3), 255, np.uint8)
    for x, y in corners:
        pixels[y : y + side, x : x + side] = 0
    write_tiff(tmp_path / "long.svs", pixels, mpp=0.2527)
    record = SlideRecord(
        slide_id="long",
        patient_id="long",
        source=str(tmp_path / "long.svs"),
        mpp=0.2527,
        tile_level0=side,
        size_level0=(width, height),
    )
    slide = ScoredSlide(record, corners, np.ones(4), (0, 1))
    (tmp_path / "overlay.png").write_bytes(overlay_png(slide))
    overlay = np.asarray(Image.open(tmp_path / "overlay.png")).astype(int)
    assert overlay.shape == (853, 2048, 3)
    painted = overlay[..., 0] - overlay[..., 2] > 40
    tissue = slide_picture(record, 2048, 853).mean(axis=2) < 128
    for rows in (np.s_[:426], np.s_[426:]):
        for columns in (np.s_[:1024], np.s_[1024:]):
            ours, theirs = (np.argwhere(mask[rows, columns]) for mask in (painted, tissue))
            assert np.abs(ours.min(0) - theirs.min(0)).max() <= 1
            assert np.abs(ours.max(0) - theirs.max(0)).max() <= 1


def test_geojson_counts_from_the_scanned_area_as_qupath_does():
    record = SlideRecord(slide_id="s", patient_id="p", tile_level0=10, origin_level0=(100, 50))
    drawn = json.loads(geojson(ScoredSlide(record, np.array([[110, 50]]), np.ones(1), (0, 1))))
    (ring,) = drawn["features"][0]["geometry"]["coordinates"]
    assert ring == [[10, 0], [20, 0], [20, 10], [10, 10], [10, 0]]


@pytest.mark.slow
def test_both_reports_show_the_slides_own_pixels(lab):
    with opened(lab.tune("mean", model="reported", report=True).report) as page:
        assert page.locator(".tiles img").count() >= 24
    with opened(eigenslide.store_report(features="vectors", workspace=lab.root).report) as page:
        assert page.locator(".masks img").count() == 16
