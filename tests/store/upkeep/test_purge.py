import numpy as np
import pytest
from stored_slides import RECIPE, slide

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.core.locations import list_files, write_file
from eigenslide.store import FeatureStore, SlideRecord
from eigenslide.store.feature_set import Staged
from eigenslide.store.sidecars import mask_uri


def files_that_hold(folder, *contents):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return [f for f in files if any(c in f.read_bytes() + f.name.encode() for c in contents)]


def test_a_purge_leaves_no_byte_of_the_patient(tmp_path):
    features = FeatureStore(tmp_path / "store").create("set", RECIPE)
    features.add([slide("b", "bo")])
    eigenslide.store_tag("before", workspace=tmp_path)
    features.add([slide("a", "ann"), slide("secret-1", "private-patient")])
    features.add([slide("secret-2", "private-patient", tiles=0)])
    features.stage([features.tiles_of(*slide("secret-3", "private-patient"))])
    features.refresh_indices()
    vector = features.bag("private-patient").features[0]
    features.derived.put("first", ["secret-1"], vector)
    write_file(mask_uri(features.side_uri, "secret-1"), b"picture")
    write_file(mask_uri(features.side_uri, "secret-4"), b"of a job that was killed")
    for left in (
        "predictions/job/set.lance/rows",
        "checkpoints/key/ray/log",
        "sets/set/.0.partial",
    ):
        write_file(f"{features.store_uri}/_eigenslide/{left}", b"private-patient")
    eigenslide.store_tag("with", workspace=tmp_path)
    others = features.bag("ann").features
    secrets = (b"secret-", b"private-patient", vector.tobytes())

    eigenslide.store_delete(patient="private-patient", workspace=tmp_path)
    assert [record.slide_id for record in features.slides()] == ["a", "b"]
    assert len(FeatureStore(features.store_uri).open("set", "with").bag("private-patient")) == 50
    assert all(files_that_hold(tmp_path, secret) for secret in secrets)

    purged = eigenslide.store_delete(patient="private-patient", purge=True, workspace=tmp_path)
    assert purged.tags_removed == ["set@with"]
    assert files_that_hold(tmp_path, *secrets) == []
    assert np.array_equal(features.bag("ann").features, others)
    assert FeatureStore(features.store_uri).open("set", "before").patients() == ["bo"]


def test_deleting_needs_an_exact_name(features, tmp_path):
    for wrong in ({}, {"patient": ["ann", "nobody"]}, {"whole_set": True}, {"slide": "ann"}):
        with pytest.raises(InputError):
            eigenslide.store_delete(workspace=tmp_path, **wrong)
    assert features.table().count_rows() == 150
    eigenslide.store_delete(features="set", whole_set=True, workspace=tmp_path)
    assert list_files(features.store_uri) == []


def test_a_purge_spares_a_slide_that_became_another_patients(features, tmp_path):
    failed = SlideRecord(slide_id="d", patient_id="wrong-patient", state="failed")
    features.commit([Staged([failed], [])])
    features.add([slide("d", "wrong-patient"), slide("blank", "wrong-patient", tiles=0)])
    eigenslide.store_reassign(slide=["d", "blank"], patient="dee", workspace=tmp_path)
    before = features.slides()
    eigenslide.store_delete(patient="wrong-patient", purge=True, workspace=tmp_path)
    assert features.slides() == before
    assert files_that_hold(tmp_path, b"wrong-patient") == []


def test_a_purge_follows_a_slide_to_its_earlier_patients(features, tmp_path):
    for patient in "pqrstuvw":
        eigenslide.store_reassign(slide="secret-1", patient=patient, workspace=tmp_path)
    purged = eigenslide.store_delete(patient="w", purge=True, workspace=tmp_path)
    assert purged.slides == {"set": ["secret-1"]}
    assert files_that_hold(tmp_path, b"secret-1") == []


def test_a_purge_removes_the_half_written_files_of_a_killed_job(features, tmp_path):
    (whole,) = (tmp_path / "store/set.lance/data").iterdir()
    for name in ("half.lance", ".tmpAbC123"):
        whole.with_name(name).write_bytes(whole.read_bytes()[:-50])
    whole.with_name("empty.lance").touch()
    eigenslide.store_delete(patient="private-patient", purge=True, workspace=tmp_path)
    assert files_that_hold(tmp_path, b"private-patient") == []
    assert eigenslide.store_verify(workspace=tmp_path).tiles == 100


@pytest.mark.parametrize("purge", [False, True])
def test_a_tcga_patient_goes_with_all_their_samples(features, tmp_path, purge):
    features.add([slide("t", "TCGA-AA-0001-01A"), slide("u", "TCGA-AA-0001")])
    deleted = eigenslide.store_delete(patient="TCGA-AA-0001", purge=purge, workspace=tmp_path)
    assert deleted.slides == {"set": ["t", "u"]}


def test_an_empty_name_does_not_stand_for_every_set(features, tmp_path):
    with pytest.raises(InputError, match="no feature set ''"):
        eigenslide.store_delete(features="", patient="ann", workspace=tmp_path)
