import os
import threading

import lance
import numpy as np
import pytest
from werkzeug.serving import make_server

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.core.locations import list_files, write_file
from eigenslide.store import FeatureStore, Recipe, SlideRecord, similar
from eigenslide.store.feature_set import Staged
from eigenslide.store.sidecars import mask_uri

RECIPE = Recipe(width=16, imported={"layout": "test"})


def slide(slide_id, patient_id, *, seed=0, tiles=50):
    vectors = np.random.default_rng([seed, *slide_id.encode()]).normal(size=(tiles, 16))
    coords = np.column_stack([100 * np.arange(tiles), np.zeros(tiles, int)])
    return SlideRecord(slide_id=slide_id, patient_id=patient_id, tile_level0=100), vectors, coords


@pytest.fixture
def features(tmp_path):
    features = FeatureStore(tmp_path / "store").create("set", RECIPE)
    features.add([slide("a", "ann"), slide("secret-1", "private-patient"), slide("c", "cy")])
    features.refresh_indices()
    return features


def test_status_gives_each_slides_state_and_reason(features, tmp_path):
    broken = SlideRecord(slide_id="d", patient_id="dee", state="failed", reason="truncated")
    features.commit([Staged([broken], [])])
    features.add([slide("e", "eve", tiles=0)])
    (status,) = eigenslide.store_status(workspace=tmp_path).sets
    assert status.counts == {"done": 3, "no tissue": 1, "failed": 1}
    assert status.slides[2] == broken
    (listed,) = eigenslide.store_list(workspace=tmp_path).sets
    assert (listed.patients, listed.slides, listed.tiles) == (3, 3, 150)


def test_verify_finds_what_another_program_broke(features, tmp_path):
    assert eigenslide.store_verify(workspace=tmp_path).failures == []
    table = lance.dataset(features.uri)
    table.insert(table.to_table(filter="slide_id = 'a' AND tile = 3"))
    table.delete("slide_id = 'c' AND tile = 7")
    (rows,) = table.to_table(filter="slide_id = 'secret-1' AND tile = 1").to_pylist()
    table.delete("slide_id = 'secret-1' AND tile = 1")
    table.insert([rows | {"vector": np.full(16, np.nan, np.float16)}], schema=table.schema)
    reasons = {f.slide_id: f.reason for f in eigenslide.store_verify(workspace=tmp_path).failures}
    assert "1 of its tiles are stored twice" in reasons["a"]
    assert "49 rows" in reasons["c"]
    assert "1 of its vectors are not finite" in reasons["secret-1"]


def test_slides_are_replaced_whole_after_another_programs_compaction(features):
    features.add([slide("d", "dee")])
    lance.dataset(features.uri).optimize.compact_files(target_rows_per_fragment=500)
    lance.dataset(features.uri).delete("slide_id = 'a'")
    lance.dataset(features.uri).optimize.compact_files(target_rows_per_fragment=40)
    features.add([slide("c", "cy", tiles=2)])
    assert {r.slide_id: r.tiles for r in features.slides()} == {"c": 2, "d": 50, "secret-1": 50}
    assert features.table().count_rows() == 102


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


def test_reassigning_moves_a_slide_between_bags(features, tmp_path):
    eigenslide.store_reassign(slide="c", patient="ann", workspace=tmp_path)
    assert features.bag("ann").slide_ids == ("a", "c")
    assert "cy" not in features.patients()
    with pytest.raises(InputError, match="no slide 'z'"):
        eigenslide.store_reassign(slide=["a", "z"], patient="x", workspace=tmp_path)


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


@pytest.mark.parametrize("indexed", [False, True])
def test_search_finds_the_nearest_tiles_within_its_filters(
    features, tmp_path, monkeypatch, indexed
):
    features.add([slide(f"s{number}", f"p{number}", tiles=100) for number in range(10)])
    if indexed:
        monkeypatch.setattr(similar, "FEWEST_INDEXED_VALUES", 0)

    def search(**filters):
        query = {"features": "set", "slide": "a", "x": 350, "y": 99, "workspace": tmp_path}
        return eigenslide.store_search(**query | filters).matches

    vectors = np.stack(features.table().to_table()["vector"].to_numpy()).astype(float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    matches = search()
    assert (matches[0].slide_id, matches[0].x) == ("a", 300)
    exact = np.sort(vectors @ vectors[3])[::-1][:10]
    assert [match.similarity for match in matches] == pytest.approx(exact, abs=2e-3)
    assert ("vector" in {index.name for index in features.table().describe_indices()}) == indexed
    assert [match.patient_id for match in search(only_patient="cy")] == ["cy"] * 10
    assert "ann" not in {match.patient_id for match in search(not_patient="ann", top=200)}
    features.add([(SlideRecord(slide_id="new", patient_id="n"), vectors[3:4], np.zeros((1, 2)))])
    features.refresh_indices()
    assert {match.slide_id for match in search(top=2)} == {"a", "new"}
    with pytest.raises(InputError, match="no stored tile"):
        search(y=100)


def test_upkeep_on_s3(s3):
    features = FeatureStore(s3).create("set", RECIPE)
    features.add([slide("a", "ann"), slide("b", "bo")])
    eigenslide.store_delete(slide="a", purge=True, store=s3)
    eigenslide.store_clean(store=s3)
    assert eigenslide.store_verify(store=s3).tiles == 50
    assert len(list_files(f"{features.uri}/data")) == 1


def test_a_server_that_ignores_conditional_writes_is_refused(s3, monkeypatch):
    from moto.server import DomainDispatcherApplication, create_backend_app

    honest = DomainDispatcherApplication(create_backend_app)

    def careless(environ, respond):
        environ.pop("HTTP_IF_NONE_MATCH", None)
        return honest(environ, respond)

    server = make_server("127.0.0.1", 0, careless, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    try:
        with pytest.raises(InputError, match="lets one commit overwrite another"):
            FeatureStore(s3).create("set", RECIPE)
        assert FeatureStore(s3).names() == []
    finally:
        server.shutdown()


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


def test_clean_removes_only_what_killed_jobs_left_long_ago(features, tmp_path):
    attempts = tmp_path / "store" / "_eigenslide" / "attempts"
    for name in ("killed/old", "running/old", "running/new"):
        write_file(str(attempts / name), b"1")
        if name.endswith("old"):
            os.utime(attempts / name, (0, 0))
    eigenslide.store_clean(workspace=tmp_path, older_than_hours=0)
    assert [job.name for job in attempts.iterdir()] == ["running"]
