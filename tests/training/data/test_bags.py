import importlib
import shutil
import sys

import numpy as np
import pytest
from tuning_cohorts import fit_here, shifted_bags, spec_for, write_cohort

import eigenslide
from eigenslide.training.aggregators.summaries import Mean
from eigenslide.training.data import bags
from eigenslide.training.data.bags import Summaries

LABELS = np.arange(20) % 2
SUMMARY = """
from eigenslide.training.aggregators.summaries import Mean
class Scaled(Mean):
    def compute(self, features):
        return {} * super().compute(features)
"""
AGGREGATOR = """
from eigenslide.training.aggregators.pooling import MeanPooling
from lab_summary import Scaled
class Ours(MeanPooling):
    summary = Scaled()
"""


@pytest.fixture
def search(tmp_path):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 5, shift=1), LABELS)

    def run(**more):
        bags._our_key.cache_clear()
        bags._loaded_code_key.cache_clear()
        spec = spec_for(cohort, set={"C": 1}, folds=2, **more)
        return fit_here(spec, tmp_path)

    yield run
    bags._our_key.cache_clear()
    bags._loaded_code_key.cache_clear()


@pytest.mark.parametrize(
    "file", ["aggregators/neural.py", "aggregators/summaries.py", "tasks/classification.py"]
)
def test_an_edit_to_our_code_outdates_fits_and_summaries(search, tmp_path, monkeypatch, file):
    copy = shutil.copytree(bags._TRAINING, tmp_path / "training")
    shutil.copytree(bags._TRAINING / "../core", tmp_path / "core")
    assert search().fitted == 2
    first = set(tmp_path.rglob("*.npy"))
    monkeypatch.setattr(bags, "_TRAINING", copy)
    assert search().fitted == 0

    (copy / file).write_text((copy / file).read_text() + "EDITED = True\n")
    assert search().fitted == 2
    second = set(tmp_path.rglob("*.npy")) - first
    assert len(first) == len(second) == len(LABELS)

    eigenslide.store_clean(workspace=tmp_path)
    assert set(tmp_path.rglob("*.npy")) == first | second
    eigenslide.store_clean(workspace=tmp_path, older_than_hours=0)
    assert set(tmp_path.rglob("*.npy")) == second


def test_an_edit_to_a_users_summary_outdates_it_and_its_fits(search, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab_aggregator.py").write_text(AGGREGATOR)
    for factor in (1, 20):
        (tmp_path / "lab_summary.py").write_text(SUMMARY.format(factor))
        importlib.invalidate_caches()
        cache = search(aggregator="lab_aggregator:Ours")
        del sys.modules["lab_summary"], sys.modules["lab_aggregator"]
        spec, stored = cache.spec, Summaries(cache.spec.inputs["a"].features)
        ours, plain = (
            stored.of(each, spec.inputs["a"].bags[0])[0]
            for each in (spec.inputs["a"].summaries[0], Mean())
        )
        assert cache.fitted == 2
        assert ours == pytest.approx(factor * plain)


def test_clean_keeps_one_version_of_each_summary_and_none_without_a_version(search, tmp_path):
    derived, slides = search().spec.inputs["a"].features.derived, ["slide-a0000"]
    other = derived.made_by("other", "1")
    for each in (derived, other):
        each.put("key", slides, np.arange(3))
    assert eigenslide.store_clean(workspace=tmp_path, older_than_hours=0).bytes_freed > 0
    assert derived.get("key", slides) is None
    assert len(list(tmp_path.rglob("*.npy"))) == len(LABELS) + 1
