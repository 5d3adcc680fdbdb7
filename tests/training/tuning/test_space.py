import numpy as np
import pytest
from planted_bags import classes
from tuning_cohorts import RECIPE, configurations, tune_here, write_cohort

from eigenslide.core.errors import InputError
from eigenslide.store import Recipe


def test_set_fixes_or_searches_a_setting_wherever_it_exists():
    chosen = {
        "anchored.epochs": 3,
        "epochs": "2",
        "C": "5, 0.5,5",
        "eigenvectors": [4],
        "smoothing": 0,
    }
    found = configurations([], chosen, {"a": RECIPE}, classes(2))
    assert [(c.aggregator, c.settings.get("C"), c.settings.get("epochs")) for c in found] == [
        ("mean", 5, None),
        ("mean", 0.5, None),
        ("anchored", None, 3),
        ("cimil", None, 2),
    ]


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"c": 1}, "no searched aggregator has: mean has C"),
        ({"C": "big"}, "C can't be 'big'"),
        ({"C": []}, "no value"),
        ({"C": list(range(1, 9999))}, "limit"),
    ],
)
def test_a_wrong_setting_is_named(chosen, message):
    with pytest.raises(InputError, match=message):
        configurations(["mean"], chosen, {"a": RECIPE}, classes(2))


def test_the_default_search_takes_tile_probabilities_of_three_classes(tmp_path):
    labels, rng = np.arange(45) % 3, np.random.default_rng(0)
    bags = [rng.dirichlet(1 + 2 * np.eye(3)[label], 20) for label in labels]
    recipe = Recipe(width=3, imported={"from": "synthetic"}, holds="probabilities")
    cohort = write_cohort(tmp_path, bags, labels, recipe=recipe)
    report = tune_here(cohort, aggregator=(), folds=3, bootstraps=50, report=True)
    assert report.cv.auroc > 0.95
    assert report.fits_reused == 3 * (2 + 18)
    with pytest.raises(InputError, match="positive_weight needs two classes"):
        configurations(["mag"], {"positive_weight": 0.9}, {"a": recipe}, classes(3))
