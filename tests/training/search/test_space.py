import pytest
from tuning_cohorts import RECIPE

from eigenslide.store.errors import InputError
from eigenslide.training.search.space import configurations


def test_set_fixes_or_searches_a_setting_wherever_it_exists():
    chosen = {
        "anchored.epochs": 3,
        "epochs": "2",
        "C": "5, 0.5,5",
        "eigenvectors": [4],
        "smoothing": 0,
    }
    found = configurations([], chosen, RECIPE, 2)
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
        configurations(["mean"], chosen, RECIPE, 2)
