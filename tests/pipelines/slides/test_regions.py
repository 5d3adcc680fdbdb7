import json

import pytest
from slide_files import corners, plan_of, scene, tissue, write_mrxs, write_tiff

from eigenslide.core.errors import SlideError
from eigenslide.store.recipe import Tiling

ANNOTATED = Tiling(annotated_regions=True, tissue="all")


def ring(left, top, right, bottom):
    points = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return [[224 * x, 224 * y] for x, y in points]


def feature(kind, coordinates, name="Tumor"):
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": {"objectType": "annotation", "classification": {"name": name}},
    }


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_tiff(tmp_path_factory.mktemp("regions") / "a.svs", scene(), factors=(4,))


@pytest.fixture
def kept(slide, tmp_path):
    def kept(regions, tiling=ANNOTATED, path=slide):
        file = tmp_path / "a.geojson"
        file.write_text(regions if isinstance(regions, str) else json.dumps(regions))
        return {
            (x // 224, y // 224) for x, y in corners(plan_of(path, tiling, regions_uri=str(file)))
        }

    return kept


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: [f], lambda f: {"type": "FeatureCollection", "features": [f]}]
)
def test_each_of_qupaths_forms_keeps_tiles_mostly_inside(kept, wrap):
    assert kept(wrap(feature("Polygon", [ring(1.3, 2, 3.3, 3)]))) == {(1, 2), (2, 2)}


def test_holes_multipolygons_overlaps_and_ignored_areas(kept):
    regions = [
        feature("Polygon", [ring(0, 0, 1, 1)], name="Ignore*"),
        feature("MultiPolygon", [[ring(0, 0, 3, 4), ring(1, 1, 2, 3)], [ring(7, 5, 8, 6)]]),
        feature("Polygon", [ring(0, 2, 3, 3)]),
        feature("Point", [1200, 1200]),
    ]
    block = {(x, y) for x in range(3) for y in range(4)}
    assert kept(regions) == block - {(0, 0), (1, 1)} | {(7, 5)}


def test_glass_inside_a_region_is_still_dropped(kept, slide):
    everywhere = feature("Polygon", [ring(-1, -1, 20, 20)])
    assert len(kept(everywhere, Tiling(annotated_regions=True))) == len(plan_of(slide)) < 63


def test_regions_count_from_the_corner_of_the_scanned_area(kept, tmp_path):
    path = write_mrxs(tmp_path / "a.mrxs", tissue(512, 640), offset_tiles=(7, 0))
    assert kept(feature("Polygon", [ring(1, 0, 2, 1)]), path=path) == {(5, 0)}


@pytest.mark.parametrize(
    ("regions", "reason"),
    [
        ("{", "can't read"),
        ("[" * 100_000, "can't read"),
        (feature("Polygon", [[[0, 0], ["x", 1], [1, 1]]]), "can't read"),
        (feature("Polygon", [ring(0, 0, float("nan"), 1)]), "can't read"),
        (feature("Polygon", None), "can't read"),
        (feature("Polygon", []), "enclose no area"),
        ([feature("LineString", [[0, 0], [5, 5]])], "enclose no area"),
        (feature("Polygon", [ring(1e12, 1e12, 2e12, 2e12)]), "cover no tile"),
    ],
    ids=range(8),
)
def test_useless_regions_fail_the_slide(kept, regions, reason):
    with pytest.raises(SlideError, match=reason):
        kept(regions)


def test_a_recipe_of_regions_never_embeds_a_whole_slide(slide):
    with pytest.raises(SlideError, match="has no regions"):
        plan_of(slide, ANNOTATED)
