import io

import cv2
import numpy as np
import pytest
from PIL import Image
from slide_files import GLASS, corners, plan_of, scene, write_tiff

from eigenslide.store.recipe import Tiling

# Scenes are drawn at 4 µm/px, where a tile of 112 µm is 28 px.
CELL = 28
TILING = Tiling(tile_px=CELL, mpp=4)
INKS = {
    "blue": (20, 40, 160),
    "navy": (20, 20, 110),
    "green": (20, 130, 60),
    "teal": (0, 150, 140),
    "black": (15, 15, 15),
    "grey": (70, 70, 75),
    "red": (210, 25, 35),
    "orange": (250, 130, 20),
    "yellow": (240, 220, 30),
}


def stained(rows, columns):
    small = np.asarray(Image.fromarray(scene()[400:1200, 600:1400]).reduce(8))
    return np.pad(small, ((0, rows * CELL), (0, columns * CELL), (0, 0)), mode="reflect")[
        : rows * CELL, : columns * CELL
    ]


def cells(rows, columns):
    return {(x * CELL, y * CELL) for x in columns for y in rows}


@pytest.fixture
def canvas():
    return np.full((10 * CELL, 16 * CELL, 3), GLASS, np.float32)


@pytest.fixture
def plan(tmp_path):
    def plan(canvas):
        noisy = canvas + np.random.default_rng(0).normal(0, 1.5, canvas.shape)
        pixels = noisy.clip(0, 255).astype(np.uint8)
        return plan_of(write_tiff(tmp_path / "a.tif", pixels, mpp=4, compression="jpeg"), TILING)

    return plan


def test_pale_tissue_is_kept_beside_dark(canvas, plan):
    canvas[28:140, 28:140] = stained(4, 4) * 0.8
    canvas[28:140, 224:336] = GLASS - (GLASS - stained(4, 4).astype(float)) * 0.15
    assert corners(plan(canvas)) == cells(range(1, 5), [1, 2, 3, 4, 8, 9, 10, 11])


def test_a_core_thinner_than_a_tile_is_kept(canvas, plan):
    canvas[74:94] = stained(1, 16)[:20]
    assert corners(plan(canvas)) == cells([2, 3], range(16))


@pytest.mark.parametrize(
    "eosin", [(235, 90, 150), (230, 110, 140), (215, 60, 130), (245, 200, 215)]
)
def test_even_eosin_is_not_taken_for_red_ink(canvas, plan, eosin):
    canvas[56:112, 56:168] = eosin
    assert corners(plan(canvas)) == cells([2, 3], range(2, 6))


@pytest.mark.parametrize("colour", INKS.values(), ids=INKS)
def test_ink_is_dropped_on_glass_and_on_tissue(canvas, plan, colour):
    canvas[:112] = stained(4, 16)
    cover = np.zeros(canvas.shape[:2], np.float32)
    cover[:, 112:168] = 0.92
    cover[168:, 280:336] = 0.55
    canvas += cv2.GaussianBlur(cover, (0, 0), 1)[..., None] * (colour - canvas)
    found = plan(canvas)
    assert corners(found) == cells(range(4), set(range(16)) - {4, 5})
    assert found.quality["ink_mm2"] >= 0.2


@pytest.mark.parametrize(
    "glass", [(255,) * 3, (243,) * 3, (205,) * 3, (236, 228, 240), (244, 240, 226)]
)
def test_a_blank_slide_has_no_tiles(canvas, plan, glass):
    canvas[:] = glass
    found = plan(canvas)
    assert found.coords.shape == (0, 2)
    assert np.isfinite(list(found.quality.values())).all()
    assert Image.open(io.BytesIO(found.thumbnail)).format == "JPEG"


def test_tinted_glass_is_not_tissue_beside_unscanned_white(canvas, plan):
    canvas[:, 112:] = 240, 232, 238
    canvas[:, :112] = 270
    canvas[56:112, 224:280] = stained(2, 2)
    assert corners(plan(canvas)) == cells([2, 3], [8, 9])


def test_a_wide_black_border_is_dropped_and_its_inside_kept(canvas, plan):
    inside = canvas[56:224, 112:280].copy()
    canvas[:] = 0
    canvas[56:224, 112:280] = inside
    canvas[84:196, 140:252] = stained(4, 4)
    assert corners(plan(canvas)) == cells(range(3, 7), range(5, 9))


def test_fluorescence_is_not_tissue(canvas, plan):
    canvas[:] = 4
    canvas[:168, :280] = (255 - stained(6, 10)[..., 1:2]) * (1, 0.25, 1.1) + 10
    assert not len(plan(canvas))


def test_a_region_with_no_glass_is_all_tissue(plan):
    found = plan(stained(5, 5))
    assert len(found) == 25
    assert found.quality["tissue_mm2"] == pytest.approx(25 * 0.112**2)
