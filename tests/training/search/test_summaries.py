import numpy as np
from tuning_cohorts import settings_for, shifted_bags, write_cohort

from eigenslide.store import FeatureSet
from eigenslide.training.aggregators.summaries import Components, Tiles
from eigenslide.training.data.bags import Summaries
from eigenslide.training.tuning.spec import build_spec

LABELS = np.arange(20) % 2


def job_for(root, **more):
    cohort = write_cohort(root, shifted_bags(LABELS, 5 + 9 * LABELS, shift=1), LABELS)
    return build_spec(settings_for(cohort, **more)).job


def test_a_cohort_beyond_the_budget_streams_to_the_same_fit(tmp_path):
    job = job_for(tmp_path, aggregator="abmil", set={"epochs": 1, "hidden": 4})
    small, ample = (Summaries(job.features, budget_bytes=budget) for budget in (500, 1e9))
    streamed, held = (run_fit(job, Fit(0, 0), summaries) for summaries in (small, ample))
    assert streamed == held
    assert held.content
    assert 0 < small.kept_bytes <= 500 < ample.kept_bytes
    assert {len(bag) for source in job.sources for bag in small.of(Tiles(), source)} == {5}


def test_one_stored_pca_serves_every_count_without_the_tiles(tmp_path, monkeypatch):
    job = job_for(tmp_path, aggregator=("cimil", "anchored"), set={"eigenvectors": "1,3"})
    assert set(job.summaries) == {Components(3)}
    Summaries(job.features).prepare([Components(3)], job.sources[1])
    monkeypatch.delattr(FeatureSet, "bag_of_slides")
    assert len(Summaries(job.features).of(Components(3), job.sources[1])) == job.draws
