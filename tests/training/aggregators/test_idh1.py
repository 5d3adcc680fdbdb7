from functools import cache

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from planted_bags import classes
from sklearn.metrics import roc_auc_score
from tuning_cohorts import configurations

from eigenslide.core.errors import InputError
from eigenslide.store import Recipe
from eigenslide.training.aggregators.idh1 import (
    BLOCKS,
    PAPER_PATCH_PX,
    Idh1,
    cut,
    smallest_patch_px,
)

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("one_thread")]
poolings = pytest.mark.parametrize("pooling", ["mean", "max"])


def network(tile_px, *, n_classes=2, **values):
    return Idh1(Idh1.configure(values), width=3 * tile_px**2, task=classes(n_classes))


def spotted(count, *, seed, n_classes=2, side=24):
    """Bags of noise. In class c above 0, the first two tiles have a spot in colour c."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % n_classes
    tiles = rng.integers(100, 160, (count, 6, side, side, 3), dtype=np.uint8)
    for bag, label in zip(tiles, labels, strict=True):
        if label:
            bag[:2, 6:16, 6:16, label] = 255
    return tiles.reshape(count, 6, -1), labels


@cache
def trained(pooling, n_classes=2):
    model = network(24, n_classes=n_classes, pooling=pooling, epochs=8, learning_rate=5e-4)
    bags, labels = spotted(6 * n_classes, seed=0, n_classes=n_classes)
    model.fit(bags[:, None], labels, seed=0)
    return model


def searched(tile_px, **chosen):
    found = configurations(
        (), chosen, {"a": Recipe(width=3 * tile_px**2, holds="pixels")}, classes(2)
    )
    return sorted({(c.settings["patch_px"], c.settings["architecture"]) for c in found})


@pytest.mark.parametrize(("pooling", "n_classes"), [("mean", 2), ("max", 2), ("max", 3)])
def test_learns_a_spot_and_finds_the_tiles_that_have_it(pooling, n_classes):
    model, (bags, labels) = trained(pooling, n_classes), spotted(18, seed=1, n_classes=n_classes)
    probabilities = model.predict(bags)
    for label in range(1, n_classes):
        assert roc_auc_score(labels == label, probabilities[:, label]) > 0.95
        scores = np.array([model.tile_scores(b, class_index=label) for b in bags[labels == label]])
        assert scores[:, :2].min() > scores[:, 2:].max()


@poolings
def test_order_repeats_blocks_and_saving_change_no_score(pooling):
    model, bag = trained(pooling), spotted(2, seed=2)[0][1]
    in_blocks = network(24, pooling=pooling, tiles_per_step=4)
    in_blocks.load_state(safetensors.numpy.load(safetensors.numpy.save(model.state())))
    logit = np.log(model.predict([bag]))[0] @ [-1, 1]
    for other, tiles in [(model, bag[::-1]), (model, np.tile(bag, (3, 1))), (in_blocks, bag)]:
        assert np.log(other.predict([tiles]))[0] @ [-1, 1] == pytest.approx(logit, abs=1e-3)
    np.testing.assert_allclose(
        in_blocks.tile_scores(bag[::-1])[::-1], model.tile_scores(bag), atol=1e-3
    )


def test_a_seed_decides_the_weights_and_the_stored_pixels_are_left_alone():
    bags, labels = spotted(4, seed=0)
    before, scores = bags.copy(), []
    for seed, augment in [(0, True), (0, True), (1, True), (0, False)]:
        model = network(24, epochs=1, augment=augment)
        model.fit(bags[:, None], labels, seed=seed)
        scores.append(model.predict([bags[0, :1]])[0, 1])
    assert scores[0] == scores[1]
    assert scores[0] not in scores[2:]
    np.testing.assert_array_equal(bags, before)


def test_a_tile_scores_the_mean_of_its_patches():
    model, (bags, _) = trained("mean"), spotted(2, seed=3)
    patches = np.concatenate([bags[1, :4], bags[0, :4]])
    tiles = patches.reshape(2, 2, 2, 24, 24, 3).transpose(0, 1, 3, 2, 4, 5).reshape(2, -1)
    cutting = network(48, patch_px=24, pooling="mean")
    cutting.load_state(model.state())
    expected = model.tile_scores(patches).reshape(2, 4).mean(1)
    np.testing.assert_allclose(cutting.tile_scores(tiles), expected, atol=1e-3)


def test_patches_that_do_not_divide_the_tile_still_cover_it():
    tile = torch.arange(224 * 224 * 3).view(1, 224, 224, 3)
    assert len(cut(tile, 128).unique()) == tile.numel()


@pytest.mark.parametrize("architecture", BLOCKS)
def test_an_architecture_runs_down_to_its_stated_size_and_no_further(architecture):
    side = smallest_patch_px(architecture)
    built = network(side, architecture=architecture).build()
    assert built([torch.zeros(1, 3 * side**2)]).shape == (1,)
    with pytest.raises(RuntimeError):
        built.embedding(torch.zeros(1, 3, side - 1, side - 1))
    with pytest.raises(InputError, match=f"at least {side} px"):
        network(side - 1, architecture=architecture)


def test_the_default_search_is_the_papers_pairs_that_fit():
    assert searched(1024) == list(zip(PAPER_PATCH_PX, "ABCCCC", strict=True))
    assert searched(224) == [(32, "A"), (64, "B"), (128, "C")]
    assert searched(27) == [(27, "A")]
    assert searched(512, architecture="C,D") == [
        (128, "C"),
        (256, "C"),
        (256, "D"),
        (512, "C"),
        (512, "D"),
    ]


@pytest.mark.parametrize(
    ("tile_px", "chosen", "message"),
    [
        (1024, {"patch_px": 32, "architecture": "C"}, "C can't run on 32 px.*architecture A"),
        (1024, {"patch_px": "64,256", "architecture": "A,C"}, "C can't run on 64 px"),
        (224, {"patch_px": 256}, "can't be cut from tiles of 224 px"),
        (27, {"architecture": "B"}, "larger --tile-px"),
        (16, {}, "at least 22 px"),
    ],
)
def test_an_impossible_pair_is_refused(tile_px, chosen, message):
    with pytest.raises(InputError, match=message):
        searched(tile_px, **chosen)


@pytest.mark.parametrize(
    ("name", "holds", "message"),
    [("mean", "pixels", "use --aggregator idh1"), ("idh1", "features", "--encoder pixels")],
)
def test_pixels_and_vectors_are_not_taken_for_each_other(name, holds, message):
    with pytest.raises(InputError, match=message):
        configurations([name], {}, {"a": Recipe(width=3072, holds=holds)}, classes(2))


@pytest.mark.parametrize("patch_px", PAPER_PATCH_PX)
def test_runs_on_glioma_regions_at_every_patch_size(real_data, patch_px):
    files = sorted((real_data / "glioma-regions").glob("*.png"))
    regions = np.stack([np.asarray(Image.open(f).convert("RGB")).ravel() for f in files])
    model = network(1024, patch_px=patch_px, epochs=1)
    model.fit(regions[:2, None, None], [0, 1], seed=0)
    assert 0 < model.predict([regions[2:]])[0, 1] < 1
