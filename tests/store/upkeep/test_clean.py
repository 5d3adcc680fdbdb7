import os

import numpy as np
import pytest
from stored_slides import RECIPE, slide

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.core.locations import list_files, write_file
from eigenslide.store import FeatureStore


def test_clean_frees_space_and_spares_tags_and_staged_rows(features, tmp_path):
    before = features.bag("ann").features
    eigenslide.store_tag("v1", workspace=tmp_path)
    for seed in (1, 2):
        features.add([slide("a", "ann", seed=seed, tiles=5000)])
    in_flight = features.stage([features.tiles_of(*slide("d", "dee"))])
    assert eigenslide.store_clean(workspace=tmp_path).bytes_freed == 0
    cleaned = eigenslide.store_clean(workspace=tmp_path, older_than_hours=0)
    assert cleaned.bytes_freed > 5000 * 16 * 2
    assert cleaned.tags_kept == ["set@v1"]
    features.commit([in_flight])
    assert len(features.bag("dee")) == 50
    assert np.array_equal(
        FeatureStore(features.store_uri).open("set", "v1").bag("ann").features, before
    )
    with pytest.raises(InputError, match="already"):
        eigenslide.store_tag("v1", workspace=tmp_path)
    assert eigenslide.store_tag("v1", delete=True, workspace=tmp_path).tags == []
    assert eigenslide.store_clean(workspace=tmp_path, older_than_hours=0).bytes_freed > 0
    assert eigenslide.store_verify(workspace=tmp_path).failures == []


def test_clean_removes_only_what_killed_jobs_left_long_ago(features, tmp_path):
    attempts = tmp_path / "store" / "_eigenslide" / "attempts"
    for name in ("killed/old", "running/old", "running/new"):
        write_file(str(attempts / name), b"1")
        if name.endswith("old"):
            os.utime(attempts / name, (0, 0))
    eigenslide.store_clean(workspace=tmp_path, older_than_hours=0)
    assert [job.name for job in attempts.iterdir()] == ["running"]


def test_reassigning_moves_a_slide_between_bags(features, tmp_path):
    eigenslide.store_reassign(slide="c", patient="ann", workspace=tmp_path)
    assert features.bag("ann").slide_ids == ("a", "c")
    assert "cy" not in features.patients()
    with pytest.raises(InputError, match="no slide 'z'"):
        eigenslide.store_reassign(slide=["a", "z"], patient="x", workspace=tmp_path)


def test_upkeep_on_s3(s3):
    features = FeatureStore(s3).create("set", RECIPE)
    features.add([slide("a", "ann"), slide("b", "bo")])
    eigenslide.store_delete(slide="a", purge=True, store=s3)
    eigenslide.store_clean(store=s3)
    assert eigenslide.store_verify(store=s3).tiles == 50
    assert len(list_files(f"{features.uri}/data")) == 1
