import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from slide_files import difference, plan_of, tiles_of, tissue, worst_difference, write_tiff

from eigenslide.pipelines.slides.stain import estimate_stain
from eigenslide.store.recipe import Tiling

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
methods = pytest.mark.parametrize("method", ["macenko", "reinhard"])

TARGET = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])


def dyed(amounts, stains):
    return (240 * np.exp(-amounts @ np.array(stains))).round().clip(0, 255).astype(np.uint8)


@methods
def test_two_stainings_of_one_tissue_come_together(tmp_path, method):
    density = -np.log((tissue() + 1.0) / 256)
    paths = [
        write_tiff(tmp_path / f"{number}.svs", dyed(density, np.diag(strength)))
        for number, strength in enumerate([(1, 1, 1), (0.55, 0.7, 0.8)])
    ]
    before = worst_difference(*(tiles_of(path) for path in paths))
    after = worst_difference(*(tiles_of(path, Tiling(stain=method)) for path in paths))
    assert after < before / 3


def test_macenko_recovers_known_stains():
    amounts = np.random.default_rng(0).uniform(0.3, 1, (56, 56, 2))
    amounts[:10, :, 0] = amounts[-10:, :, 1] = 0
    tiles = dyed(amounts, [[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])[None]
    estimate_stain("macenko", tiles).normalise(tiles)
    assert difference(tiles[0], dyed(amounts * (1.9705, 1.0308), TARGET)) < 2


@methods
def test_a_near_blank_slide_is_left_as_it_is(tmp_path, method):
    pixels = np.full((448, 448, 3), 243, np.uint8)
    pixels[:8, :8] = 120, 60, 150
    path, tiling = write_tiff(tmp_path / "a.svs", pixels), Tiling(stain=method, tissue="all")
    assert plan_of(path, tiling).quality["stain_normalised"] == 0
    assert worst_difference(tiles_of(path, tiling), tiles_of(path)) == 0


def test_macenko_keeps_the_glass_of_a_stained_slide_light():
    tiles = np.full((2, 8, 8, 3), [[[[240]]], [[[255]]]], np.uint8)
    estimate_stain("macenko", [tissue()]).normalise(tiles)
    assert tiles.min() >= 235


@methods
@given(colours=arrays(np.uint8, st.tuples(st.integers(1, 4), st.just(3))))
def test_any_few_colours_give_finite_numbers(method, colours):
    tiles = np.resize(colours, (1, 32, 32, 3))
    if estimate := estimate_stain(method, tiles):
        assert all(np.isfinite(value).all() for value in vars(estimate).values())
        estimate.normalise(tiles)
