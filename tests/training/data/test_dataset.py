"""Labels by slide, where nothing says who the patients are."""

import numpy as np
import pytest
from tuning_cohorts import search_here, spec_for, write_table

from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore, Recipe, SlideRecord

WIDTH = 64
LABELS = np.random.default_rng(0).permutation(30) % 2


def by_slide(root, name, *, likeness, id_column="slide_id", each=3):
    """Random labels for 30 patients. `likeness` scales what one patient's slides share."""
    rng = np.random.default_rng(1)
    signatures = likeness * rng.normal(size=(30, WIDTH))
    owners = np.arange(30).repeat(each)
    ids = [name(patient, n) for n, patient in enumerate(owners)]
    FeatureStore(root / "store").create("a", Recipe(width=WIDTH, imported={})).add(
        (
            SlideRecord(slide_id=slide_id, patient_id=slide_id),
            signatures[patient] + rng.normal(size=(20, WIDTH)),
            np.zeros((20, 2), int),
        )
        for slide_id, patient in zip(ids, owners, strict=True)
    )
    write_table(root / "y.csv", **{id_column: ids}, y=LABELS[owners])
    write_table(root / "slides.csv", slide_id=ids, case_id=owners, y=LABELS[owners])
    return {"workspace": root, "features": "a", "labels": root / "y.csv", "target": "y"}


def telling(patient, n):
    return f"P{patient:02}_{n % 3}"


def opaque(patient, n):
    return f"{n * 7919 % 1000:03}"


@pytest.mark.parametrize(
    ("name", "options", "evidence"),
    [
        (telling, {"likeness": 0}, "names"),
        (lambda p, n: f"S21-{p:04}-{'ABC'[n % 3]}1 HE", {"likeness": 0}, "names"),
        (lambda p, n: f"case{p}{'abc'[n % 3]}", {"likeness": 0}, "names"),
        (lambda p, n: f"P{p:02}HE{n % 3}", {"likeness": 0}, "names"),
        (lambda p, n: f"S{n % 3}_P{p:02}", {"likeness": 0}, "names"),
        (opaque, {"likeness": 1}, "near-identical bags"),
        (opaque, {"likeness": 1, "each": [3] * 4 + [1] * 26}, "near-identical bags"),
        (telling, {"likeness": 1, "id_column": "patient_id"}, "near-identical bags"),
    ],
)
def test_several_slides_of_one_patient_are_noticed(tmp_path, name, options, evidence):
    cohort = by_slide(tmp_path, name, **options)
    with pytest.raises(InputError, match=f"but {evidence} suggest.*--slide-table"):
        spec_for(cohort)
    assert len(spec_for(cohort, slides_are_patients=True).train) > 30
    assert len(spec_for(cohort, labels=tmp_path / "slides.csv").train) == 30


@pytest.mark.parametrize(
    "name", [opaque, lambda p, n: f"site{p % 6}_{n}", lambda p, n: f"{'tn'[LABELS[p]]}_{n}"]
)
def test_one_slide_a_patient_passes(tmp_path, name):
    assert len(spec_for(by_slide(tmp_path, name, likeness=1, each=1)).train) == 30


def test_the_leak_is_real_and_the_grouping_closes_it(tmp_path):
    cohort = by_slide(tmp_path, telling, likeness=1) | {"set": {"C": 100}}
    assert search_here(cohort, slides_are_patients=True)[1].cv.auroc > 0.95
    assert not search_here(cohort, labels=tmp_path / "slides.csv")[1].cv.beats_chance


@pytest.mark.parametrize(("name", "target"), [("glioma", "idh"), ("kidney", "project")])
def test_real_patients_of_one_hospital_are_not_taken_for_one(real_data, tmp_path, name, target):
    import pandas as pd

    tiles = pd.read_parquet(real_data / "tcga-bags" / f"{name}.parquet")
    table = pd.read_csv(real_data / "tcga-bags" / f"{name}.csv").set_index("patient_id")
    bags = {p: np.stack(own["vector"]) for p, own in tiles.groupby("patient_id")}
    FeatureStore(tmp_path / "store").create("a", Recipe(width=192, imported={})).add(
        (SlideRecord(slide_id=f"s{n}", patient_id=f"s{n}"), bag, np.zeros((len(bag), 2), int))
        for n, bag in enumerate(bags.values())
    )
    ids, labels = [f"s{n}" for n in range(len(bags))], table[target].fillna("")[list(bags)]
    write_table(tmp_path / "y.csv", slide_id=ids, y=labels)
    cohort = {"workspace": tmp_path, "features": "a", "labels": tmp_path / "y.csv", "target": "y"}
    assert len(spec_for(cohort).train) > 400
