import numpy as np
from tuning_cohorts import fit_here, shifted_bags, spec_for, write_cohort

from eigenslide.store import FeatureSet
from eigenslide.training.aggregators.summaries import Components, Tiles
from eigenslide.training.data.bags import Summaries

LABELS = np.arange(20) % 2


def cohort_in(root, seed=0):
    return write_cohort(root, shifted_bags(LABELS, 5 + 9 * LABELS, shift=1, seed=seed), LABELS)


def test_one_stored_pca_serves_every_count_without_the_tiles(tmp_path, monkeypatch):
    options = {"aggregator": ("cimil", "anchored"), "set": {"eigenvectors": "1,3"}}
    spec = spec_for(cohort_in(tmp_path), **options)
    assert spec.inputs["a"].summaries == [Components(3)]
    Summaries(spec.inputs["a"].features).prepare([Components(3)], spec.inputs["a"].bags[1])
    monkeypatch.delattr(FeatureSet, "bag_of_slides")
    assert (
        len(Summaries(spec.inputs["a"].features).of(Components(3), spec.inputs["a"].bags[1]))
        == spec.draws
    )


def test_a_fit_is_reused_only_if_whole_and_of_the_same_inputs(tmp_path):
    cohort = cohort_in(tmp_path / "a")

    def fitted(options=cohort, **more):
        return fit_here(spec_for(options, **{"set": {"C": 1}} | more), tmp_path / "f").fitted

    assert (fitted(), fitted(), fitted(seed=1), fitted(set={"C": "1,2"})) == (5, 0, 5, 5)
    assert fitted(cohort_in(tmp_path / "b", seed=1)) == 5
    for file in (tmp_path / "f").rglob("*-0.safetensors"):
        file.write_bytes(file.read_bytes()[:-9])
    assert fitted() == 1


def test_tiles_beyond_the_budget_are_not_kept(tmp_path):
    read = spec_for(cohort_in(tmp_path), aggregator="abmil").inputs["a"]
    small = Summaries(read.features, budget_bytes=500)
    assert {len(tiles) for bag in read.bags for tiles in small.of(Tiles(), bag)} == {5}
    assert {len(small.sample(bag, 99, seed=[0], turn=3)) for bag in read.bags} == {5}
    assert 0 < small.kept_bytes <= 500
