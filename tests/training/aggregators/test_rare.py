"""Lesions of a few tiles in a thousand, in synthetic bags that each have a stain of their own."""

import numpy as np
import pytest
from planted_bags import classes, fit, summarise
from sklearn.metrics import roc_auc_score
from tuning_cohorts import search_here, write_cohort

from eigenslide.store import Recipe
from eigenslide.training.aggregators.abmil import Abmil
from eigenslide.training.aggregators.summaries import (
    FastComponents,
    UnusualTiles,
    fast_components,
    principal_components,
)

pytestmark = pytest.mark.usefixtures("one_thread")

LABELS = np.arange(60) % 2


def focal_bags(labels, *, tiles=1000, width=48, lesion=4):
    rng = np.random.default_rng(0)
    kinds, bags = rng.normal(size=(7, width)), []
    for label in labels:
        own = rng.choice(6, tiles, p=rng.dirichlet(np.full(6, 3)))
        own[: lesion * label] = 6
        noise = rng.normal(scale=0.5, size=(tiles, width))
        bags.append((kinds[own] + noise + rng.normal(size=width)).astype(np.float16))
    return bags


@pytest.mark.parametrize(("tiles", "width"), [(1000, 48), (3000, 300)])
def test_the_lesion_is_most_unusual_in_any_order(tiles, width):
    (bag,) = focal_bags([1], tiles=tiles, width=width)
    packed = UnusualTiles(4).compute(bag)
    assert {*map(bytes, packed[1::2])} == {*map(bytes, bag[:4].astype(np.float32))}
    np.testing.assert_array_equal(UnusualTiles(9).compute(bag[::-1])[:9], packed)


def test_fast_eigenvectors_are_near_the_exact_ones_whatever_their_count():
    rng = np.random.default_rng(0)
    bag = (rng.normal(size=(3000, 300)) * (0.1 + 0.7 ** np.arange(300))).astype(np.float16)
    (_, exact, spreads), (_, fast, estimates) = (
        principal_components(bag, 4),
        fast_components(bag, 4),
    )
    assert (exact * fast).sum(axis=1).min() > 0.99
    assert estimates == pytest.approx(spreads, rel=0.05)
    few, many = (FastComponents(count).compute(bag) for count in (4, 90))
    np.testing.assert_allclose(few, many[:5], atol=1e-6)


@pytest.mark.parametrize("lesion", [4, 0])
def test_the_default_search_finds_a_lesion_and_nothing_in_noise(tmp_path, lesion):
    bags, recipe = focal_bags(LABELS, lesion=lesion), Recipe(width=48, imported={})
    cohort = write_cohort(tmp_path, bags, LABELS, recipe=recipe)
    model, found, _ = search_here(cohort, aggregator=())
    assert found.cv.beats_chance == bool(lesion)
    assert found.fits_run < 0.65 * 5 * len(found.leaderboard)
    if lesion:
        assert found.winner.aggregator == "rare"
        assert found.cv.auroc > 0.9
        assert set(np.argsort(-model.explain(bags[1])[1])[:4]) == {0, 1, 2, 3}


def test_centred_attention_finds_the_lesion_and_ignores_the_stain():
    model = Abmil(Abmil.configure({"centred": True}), width=48, task=classes(2))
    bags = focal_bags(LABELS)
    fit(model, bags[:40], LABELS[:40])
    scores = model.predict(summarise(model, bags[40:]))[:, 1]
    assert roc_auc_score(LABELS[40:], scores) > 0.95
    restained = model.predict([bag.astype(np.float32) + 3 for bag in bags[40:]])[:, 1]
    assert restained == pytest.approx(scores, abs=1e-3)
