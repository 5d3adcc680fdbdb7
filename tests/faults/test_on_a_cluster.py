"""Jobs on a head and two workers. EIGENSLIDE_TEST_KILLS sets how often a driver is killed."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from command_line import run_json
from embedding_runs import (
    RECIPE,
    SLIDES,
    Job,
    assert_complete,
    differing,
    has_committed,
    rows_by_slide,
    table_files,
)
from servers import RayCluster, S3Server, can_mount, mlflow_server
from tuning_cohorts import shifted_bags, write_cohort, write_table

from eigenslide.store import FeatureStore

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("EIGENSLIDE_TEST_KILLS", "2"))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home, private = tmp_path_factory.mktemp("nodes"), tmp_path_factory.mktemp("driver")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        s3 = S3Server(home)
        cluster = RayCluster(home, private, s3.env)
    with closing(cluster):
        yield SimpleNamespace(cluster=cluster, s3=s3, private=private, env=cluster.env | s3.env)
    s3.stop()


@pytest.fixture
def start(lab, slides, tiny_encoder):
    jobs = []

    def start_job(store, *more, source=slides):
        jobs.append(Job(source, tiny_encoder, store, *more, env=lab.env))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.process.kill()


def drive(lab, program, *arguments):
    """The JSON that a Python program on the cluster prints last."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    printed = subprocess.check_output(
        command, env=os.environ | lab.env, cwd=lab.private, timeout=240
    )
    return json.loads(printed.splitlines()[-1])


def test_a_study_runs_on_s3_and_mlflow_and_others_take_it_up(lab, slides, tiny_encoder, clean):
    s3, folder = lab.s3, lab.private
    ids = sorted(clean)
    write_table(folder / "labels.csv", patient_id=ids, y=[n % 2 for n in range(SLIDES)])
    encoder = s3.upload(shutil.copytree(tiny_encoder, folder / "encoder"))
    tune = {"labels": "labels.csv", "target": "y", "model": "m", "aggregator": "mean"}
    embed = {"source": s3.upload(slides), "encoder": encoder, "keep_background": True, **RECIPE}
    (folder / "study.yaml").write_text(json.dumps({"embed": embed, "tune": tune}))
    run = ("run", "study.yaml", "--store", f"{s3.uri}/study")
    with mlflow_server(folder, artifacts=f"{s3.uri}/artifacts", env=s3.env) as uri:

        def elsewhere(name, *words):
            env = lab.env | {"MLFLOW_TRACKING_URI": uri, "EIGENSLIDE_CACHE": str(folder / name)}
            return run_json(*words, "--workspace", f"{name}-workspace", cwd=folder, env=env)

        first = elsewhere("first", *run)
        assert_complete(rows_by_slide(f"{s3.uri}/study", s3), clean)
        assert [key for key in s3.keys("artifacts") if key.endswith("MLmodel")]
        fits = s3.keys("study/_eigenslide/sets/set/search")
        assert len(fits) >= 5

        s3.client.delete_object(Bucket=s3.bucket, Key=fits[0])
        second = elsewhere("second", *run)
        assert second["embed"]["slides_skipped"] == SLIDES
        assert (first["tune"]["fits_run"], second["tune"]["fits_run"]) == (len(fits), 1)
        assert second["tune"]["cv"] == first["tune"]["cv"]

        alone = s3.env | {"MLFLOW_TRACKING_URI": uri, "EIGENSLIDE_CACHE": str(folder / "fourth")}
        words = ("predict", "models:/m/1", slides / "s00.svs", "--workspace", "empty")
        (scored,) = run_json(*words, cwd=folder, env=alone)["predictions"]
    assert (scored["patient_id"], scored["tiles"]) == ("s00", 16)
    assert 0 < scored["probability"] < 1


REFUSALS = """
import json, sys, eigenslide
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.core.errors import InputError

said = []
with connected():
    for verb, settings in json.loads(sys.argv[1]):
        try:
            getattr(eigenslide, verb)(**settings)
        except InputError as error:
            said.append(str(error))
print(json.dumps(said))
"""


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
def test_paths_that_workers_cant_see_are_refused(lab, slides, tiny_encoder, tmp_path):
    hidden = lab.private / "hidden"
    shutil.copytree(tiny_encoder, hidden / "encoder")
    shutil.copy(slides / "s01.svs", hidden)
    square = {"type": "Polygon", "coordinates": [[[0, 0], [99, 0], [99, 99], [0, 99], [0, 0]]]}
    (hidden / "s00.geojson").write_text(json.dumps({"type": "Feature", "geometry": square}))
    (hidden / "slides.csv").write_text(f"path\n{slides}/s00.svs\n{hidden}/s01.svs\n")
    labels = [0, 1] * 10
    tune = write_cohort(hidden, shifted_bags(labels, 4, shift=1), labels)
    shared = {"source": slides / "s00.svs", "encoder": tiny_encoder, "store": tmp_path, **RECIPE}
    calls = [
        ("embed", shared | {"store": hidden / "store"}),
        ("embed", shared | {"source": hidden / "slides.csv"}),
        ("embed", shared | {"regions": hidden, "features": "annotated"}),
        ("embed", shared | {"encoder": hidden / "encoder"}),
        ("tune", tune | {"model": "m", "aggregator": "mean"}),
    ]
    said = drive(lab, REFUSALS, json.dumps(calls, default=str))
    for message, what in zip(said, ["store", "slides", "regions", "weights", "store"], strict=True):
        assert message.startswith("2 of 2 nodes can't see")
        assert f"the {what} at" in message
    assert "s01.svs" in said[1]
    assert "s00.svs" not in said[1]


def test_a_driver_killed_at_any_moment_leaves_slides_whole_or_absent(start, clean, tmp_path):
    chance, rows = random.Random(0), {}
    for kill in range(KILLS):
        if len(rows) > SLIDES // 2:
            features = FeatureStore(tmp_path).open("set")
            features.delete(set(chance.sample(sorted(rows), len(rows) - SLIDES // 4)))
        committed, job = rows_by_slide(tmp_path), start(tmp_path, "--actors=1")
        if kill == 0:
            job.reach(lambda: has_committed(tmp_path))
        if kill % 10 == 9:
            time.sleep(chance.uniform(0, 5))
        else:
            # Workers write data files, and a commit begins by writing its transaction.
            kind, most_delay_s = [("data", 1), ("_transactions", 0.002)][kill % 2]
            count = max(len(table_files(tmp_path, kind)), kind == "_transactions")
            job.reach(lambda k=kind, n=count: len(table_files(tmp_path, k)) > n, every_s=0.001)
            time.sleep(chance.uniform(0, most_delay_s))
        job.process.kill()
        job.ends_with(-signal.SIGKILL)
        rows = rows_by_slide(tmp_path)
        assert not differing(rows, clean)
        assert rows.keys() >= committed.keys()
        assert kill or 0 < len(rows) < SLIDES
        print(f"kill {kill + 1} left {len(rows)} slides")
    start(tmp_path).ends_with(0)
    assert_complete(rows_by_slide(tmp_path), clean)


def test_a_job_outlives_an_actor_and_a_node(lab, start, clean, tmp_path):
    job = start(tmp_path)
    job.reach(lambda: table_files(tmp_path, "data"))
    os.kill(job.reach(lab.cluster.encoder_actors)[0], signal.SIGKILL)
    written = table_files(tmp_path, "data")
    job.reach(lambda: table_files(tmp_path, "data") > written)
    assert len(rows_by_slide(tmp_path)) < SLIDES
    lab.cluster.tell("kill a node")
    try:
        job.ends_with(0)
    finally:
        lab.cluster.tell("replace it")
    assert_complete(rows_by_slide(tmp_path), clean)


def test_three_jobs_that_race_store_each_slide_once(start, clean, tmp_path):
    jobs = [start(tmp_path, "--actors=1", "--json") for _ in range(3)]
    reports = [json.loads(job.ends_with(0).splitlines()[-1]) for job in jobs]
    assert sum(report["slides_done"] for report in reports) > SLIDES
    assert_complete(rows_by_slide(tmp_path), clean)


@pytest.mark.parametrize("on_s3", ["store", "slides"])
def test_an_outage_stops_the_job_and_fails_no_slide(lab, start, slides, clean, tmp_path, on_s3):
    s3 = lab.s3 if on_s3 == "store" else None
    store = f"{lab.s3.uri}/outage" if s3 else tmp_path
    source = slides if s3 else lab.s3.upload(slides)
    job = start(store, "--actors=1", source=source)
    job.reach(lambda: s3.keys("outage/set.lance/data") if s3 else table_files(store, "data"))
    lab.s3.stop()
    try:
        assert "Finished work is kept" in job.ends_with(3)
    finally:
        lab.s3.start()
    assert not differing(rows_by_slide(store, s3), clean)
    assert not (s3.keys("outage/_eigenslide/sets/set/outcomes") if s3 else [*store.rglob("outc*")])
    if s3:
        start(store, source=source).ends_with(0)
        assert_complete(rows_by_slide(store, s3), clean)


STALLS = """
import json, logging, os, signal, sys, time, eigenslide
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.pipelines.embedding import job
from eigenslide.core import progress
from eigenslide.store import FeatureStore

embed, tune = json.loads(sys.argv[1])
progress.STALL_S, notes = 0.5, []
# A shell that runs the tests in the background has them ignore this signal.
signal.signal(signal.SIGINT, signal.default_int_handler)

class Stuck(job.Worker):
    def embed(self, batch):
        if any(chunk.record.slide_id != "s00" for chunk in batch.chunks):
            time.sleep(3600)
        return super().embed(batch)

def interrupted(verb, settings, when):
    class Watcher(logging.Handler):
        def emit(self, record):
            notes.append(record.getMessage())
            if when(notes[-1]):
                progress.log.handlers = []
                os.kill(os.getpid(), signal.SIGINT)

    progress.log.handlers, progress.log.level = [Watcher()], logging.INFO
    try:
        verb(**settings)
    except KeyboardInterrupt as interrupt:
        return interrupt

def stuck_with_one_slide_committed(note):
    return "work in hand" in note and FeatureStore(embed["store"]).open("set").patients()

with connected():
    import ray

    job.Worker = Stuck
    kept = [interrupted(eigenslide.embed, embed, stuck_with_one_slide_committed)]
    hogs = ray.util.placement_group([{"CPU": 1}] * 2)
    assert hogs.wait(120), "the stopped job kept its CPUs"
    for verb, settings in (eigenslide.embed, embed), (eigenslide.tune, tune):
        kept.append(interrupted(verb, settings, lambda note: "no node has free" in note))
    ray.util.remove_placement_group(hogs)
    assert ray.util.placement_group([{"CPU": 1}] * 2).wait(120)
assert all(kept)
print(json.dumps(notes))
"""


def test_a_stalled_job_commits_says_why_and_gives_its_cpus_back(
    lab, slides, tiny_encoder, tmp_path
):
    labels = [0, 1] * 10
    tune = write_cohort(tmp_path, shifted_bags(labels, 4, shift=1), labels)
    embed = {"source": slides, "encoder": tiny_encoder, "store": tmp_path / "store", **RECIPE}
    settings = [embed | {"keep_background": True}, tune | {"model": "m", "aggregator": "mean"}]
    notes = drive(lab, STALLS, json.dumps(settings, default=str))
    assert any("waiting for the encoder to load" in note for note in notes)
    crowded = {note.partition(":")[0] for note in notes if "no node has free" in note}
    assert crowded == {"Embedding", "Summarising"}, notes
