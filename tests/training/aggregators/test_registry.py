import subprocess
import sys
from itertools import pairwise

import pytest
from planted_bags import classes, small

from eigenslide.core.errors import InputError
from eigenslide.training.aggregators.registry import aggregator_class


def test_a_users_class_is_found_by_path_and_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "lab_models.py").write_text(
        "from eigenslide.training.aggregators.pooling import MeanPooling\n"
        "class Ours(MeanPooling):\n    name = 'ours'\n"
    )
    info = tmp_path / "lab_models-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: lab-models\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[eigenslide.aggregators]\nours = lab_models:Ours\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert aggregator_class("ours") is aggregator_class("lab_models:Ours")
    assert aggregator_class("ours").name == "ours"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("meen", "choose from mean, max"),
        ("no_such_module:Model", "can't be imported"),
        ("json:Missing", "can't be imported"),
        ("a b:", "can't be imported"),
        ("json:JSONDecoder", "not an aggregator"),
        ("eigenslide.training.aggregators.base:Aggregator", "define Settings, fit"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        aggregator_class(name)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mean", "C", "nan"),
        ("cimil", "eigenvectors", "0"),
        ("anchored", "smoothing", "1"),
        ("transmil", "hidden", "12"),
        ("mag", "kernel", "cubic"),
        ("mag", "positive_weight", "1"),
    ],
)
def test_a_wrong_setting_is_named(name, key, value):
    with pytest.raises(InputError, match=f"{key} can't be '{value}'"):
        aggregator_class(name).configure({key: value})


def test_a_class_of_the_running_script_is_refused_with_the_fix(monkeypatch):
    mine = type("Mine", (aggregator_class("mean"),), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Mine", mine, raising=False)
    with pytest.raises(InputError, match=r"running script or notebook.* name it lab_models:Mine"):
        aggregator_class("__main__:Mine")


def test_vectors_are_refused_where_probabilities_are_needed():
    cls = aggregator_class("mag")
    with pytest.raises(InputError, match="needs tile probabilities"):
        cls(cls.configure({}), width=384, task=classes(2))


def test_complexity_orders_configurations_across_aggregators():
    rising = [small("counting"), small("mean", C=10), small("mean", C=1)]
    rising += [small("anchored", eigenvectors=2), small("cimil", eigenvectors=4), small("abmil")]
    assert all(a.complexity < b.complexity for a, b in pairwise(rising))


def test_predicting_with_mean_loads_no_learning_library():
    script = """
import sys
import numpy as np
from eigenslide.training.aggregators.registry import aggregator_class
cls = aggregator_class("mean")
from eigenslide.training.tasks.classification import Classification
model = cls(cls.configure({}), width=3, task=Classification(classes=("a", "b")))
model.load_state({"slopes": np.ones((2, 3)), "intercepts": np.zeros(2)})
model.predict([model.summary.compute(np.ones((4, 3)))])
assert not {"torch", "sklearn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
