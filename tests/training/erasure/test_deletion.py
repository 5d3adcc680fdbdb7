import csv
import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest
from tuning_cohorts import RECIPE, shifted_bags, tune_here, write_cohort, write_table

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.core.locations import write_file
from eigenslide.pipelines.slides import write_synthetic_slide
from eigenslide.serving.jobs.records import Job, JobFiles, JobSpec, Pending
from eigenslide.store import FeatureStore, SlideRecord

GONE = "Zq-771"
LABELS = [0, 1] * 12


def holding(root, *secrets):
    paths = [(path, str(path.relative_to(root))) for path in root.rglob("*")]
    contents = {name: name.encode() + (p.read_bytes() if p.is_file() else b"") for p, name in paths}
    return sorted(
        n for n, content in contents.items() if any(s.encode() in content for s in secrets)
    )


def patients_in(root, name):
    sheets = (csv.DictReader(file.read_text().splitlines()) for file in root.rglob(name))
    return [{row["patient_id"] for row in sheet} for sheet in sheets]


def places(deleted):
    return [place for remnant in deleted.beyond_reach for place in remnant.where]


def queue_jobs(root, slides):
    files, now = JobFiles(str(root / "jobs")), datetime.now(UTC)
    options = {"regions": None, "slide_mpp": None, "clinical_value": None, "top_tiles": 0}
    for job_id, slide_id in (("theirs", "scanA9"), ("other", "scan03")):
        files.finish(Job(id=job_id, state="done", created=now, heatmaps=[slide_id]))
        write_file(files.heatmap(job_id, 0, "png"), b"picture")
    for job_id, named in (("named", (str(slides / "scanB9.svs"),)), ("uploaded", ())):
        order = JobSpec(slides=named, **options)
        files.save(Pending(job=Job(id=job_id, created=now), order=order, server="s"))
    write_file(f"{files.uploads('uploaded')}/patient/{GONE}_new.svs", b"slide")


@pytest.mark.slow
def test_a_purge_leaves_a_whole_study_working_and_without_the_patient(
    tmp_path, tiny_encoder, ray_session
):
    root, slides = tmp_path / "workspace", tmp_path / "slides"
    slides.mkdir()
    patient_of = {
        "scanA9": GONE,
        "scan01": GONE[:-1],
        **{f"scan{n:02}": f"p{n}" for n in range(2, 14)},
    }
    for number, name in enumerate(patient_of):
        write_synthetic_slide(slides / f"{name}.svs", seed=number, planted=number % 2 == 1)
    ids, split = list(patient_of.values()), ["train"] * 10 + ["test"] * 4
    write_table(tmp_path / "y.csv", patient_id=ids, y=LABELS[:14], split=split)
    (slides / "scanB9.svs.partial").touch()
    patient_of["scanB9"] = GONE
    write_table(tmp_path / "whose.csv", slide_id=list(patient_of), patient_id=patient_of.values())
    here = {"workspace": root, "features": "set"}
    embedding = here | {"encoder": tiny_encoder, "slide_table": tmp_path / "whose.csv"}
    eigenslide.embed(slides, **embedding)
    options = here | {
        "labels": tmp_path / "y.csv",
        "target": "y",
        "split_column": "split",
        "folds": 2,
    }
    first, _ = (tune_here(options, report=report, set={"C": 1}) for report in (True, False))
    eigenslide.store_report(**here)
    eigenslide.heatmap("models:/m/1", slide=["scanA9", "scan01"], top_tiles=2, **here)
    queue_jobs(root, slides)
    with closing(sqlite3.connect(root / "mlflow.db")) as database, database:
        for key in ("mlflow.note.content", "dropped"):
            database.execute(
                "INSERT INTO tags VALUES (?, ?, ?)", (key, f"see {GONE} " * 500, first.run_id)
            )
        database.execute("DELETE FROM tags WHERE key = 'dropped'")
    before = eigenslide.predict("models:/m/1", **here).predictions
    secrets = GONE, "scanA9", "scanB9"
    kinds = {name.split("/")[0] for name in holding(root, *secrets)}
    assert kinds >= {"store", "artifacts", "reports", "heatmaps", "jobs", "mlflow.db"}

    purged = eigenslide.store_delete(patient=GONE, purge=True, workspace=root)
    assert holding(root, *secrets) == []
    assert purged.slides == {"set": ["scanA9", "scanB9"]}
    assert {str(slides / "scanA9.svs"), "models:/m/1", "models:/m/2"} <= set(places(purged))
    assert patients_in(root, "folds.csv") == [set(ids[1:10])] * 2
    assert {path.stem for path in root.glob("jobs/*/*")} == {"other"}
    assert {path.stem for path in root.glob("heatmaps/m/**/*.*")} == {"scan01"}
    assert eigenslide.predict("models:/m/1", **here).predictions == before
    assert eigenslide.compare("models:/m/1", "models:/m/2", workspace=root).patients == 4
    assert eigenslide.models_promote("models:/m/2", force=True, workspace=root).champion == 2

    shutil.copy(slides / "scanA9.svs", slides / "renamed.svs")
    write_synthetic_slide(slides / "new.svs", seed=99, planted=False)
    patient_of |= {"renamed": "someone", "new": GONE}
    write_table(tmp_path / "whose.csv", slide_id=list(patient_of), patient_id=patient_of.values())
    again = eigenslide.embed(slides, **embedding)
    assert (again.erased, again.slides_done, again.failures) == (
        ["new", "renamed", "scanA9", "scanB9"],
        0,
        [],
    )
    scored = eigenslide.predict("models:/m/1", slides / "scanA9.svs", workspace=root).predictions
    assert [each.patient_id for each in scored] == ["scanA9"]
    assert holding(root, *secrets) == []
    assert eigenslide.embed(slides, readmit=True, **embedding).slides_done == 3
    assert eigenslide.embed(slides, **embedding).erased == []


@pytest.mark.parametrize("prefix", ["", "p", "=p"])
@pytest.mark.slow
def test_patients_with_similar_ids_stay_in_every_table(tmp_path, prefix):
    ids = [f"{prefix}{number}" for number in range(1, 25)]
    options = write_cohort(tmp_path, shifted_bags(LABELS, 5, shift=2), LABELS, ids=ids)
    labelled = [*ids, f"{prefix}100", f"{prefix}1000"]
    write_table(tmp_path / "a.csv", patient_id=labelled, y=[*LABELS, 0, 1])
    for _ in range(2):
        tune_here(options, folds=3, report=True)
    (before, _) = patients_in(tmp_path, "out_of_fold.csv")
    purged = eigenslide.store_delete(patient=[ids[0], labelled[-2]], purge=True, workspace=tmp_path)
    for after in patients_in(tmp_path, "out_of_fold.csv"):
        assert [each.lstrip("'") for each in before - after] == [ids[0]]
    for file in tmp_path.rglob("findings.json"):
        findings = json.loads(file.read_text())
        assert findings["excluded"] == {labelled[-1]: "no slide"}
        assert findings["classes"] == {"0": 12, "1": 12}
        assert any(f"'[erased]', '{labelled[-1]}'" in note for note in findings["notes"])
    assert list(tmp_path.glob("reports/m/*")) == []
    assert ["Withdrawn" in file.read_text() for file in tmp_path.rglob("report.html")] == [True] * 2
    assert str(tmp_path / "a.csv") in places(purged)
    assert eigenslide.compare("models:/m/1", "models:/m/2", workspace=tmp_path).patients == 23
    with pytest.raises(InputError, match="holds no 'nobody'"):
        eigenslide.store_delete(patient=[ids[1], "nobody"], purge=True, workspace=tmp_path)
    assert ids[1] in FeatureStore(tmp_path / "store").open("a").patients()


def own_patients(tmp_path, name, *slide_ids, seed=0):
    features = FeatureStore(tmp_path / "store").create(name, RECIPE)
    bags = shifted_bags([0] * len(slide_ids), 5, shift=0, seed=seed)
    records = (SlideRecord(slide_id=each, patient_id=each) for each in slide_ids)
    features.add((r, bag, np.zeros((5, 2), int)) for r, bag in zip(records, bags, strict=True))
    return features


@pytest.mark.parametrize("deleted_first", [False, True])
def test_a_patient_is_found_through_a_grouping_in_every_set_of_those_slides(
    tmp_path, deleted_first
):
    slides = "scanA9", "scanB9", "c", "d"
    grouped, twin = (own_patients(tmp_path, name, *slides) for name in ("grouped", "twin"))
    grouped.grouping.write(dict(zip(slides, (GONE, GONE, "cy", "cy"), strict=True)))
    if deleted_first:
        eigenslide.store_delete(patient=GONE, workspace=tmp_path)
        assert grouped.grouping.read() == {"c": "cy", "d": "cy"}
        eigenslide.store_clean(older_than_hours=0, workspace=tmp_path)
    purged = eigenslide.store_delete(patient=GONE, purge=True, workspace=tmp_path)
    assert purged.slides == {name: ["scanA9", "scanB9"] for name in ("grouped", "twin")}
    assert twin.patients() == ["c", "d"]
    assert holding(tmp_path, GONE, "scanA9", "scanB9") == []
    eigenslide.store_reassign(slide="d", patient="dee", workspace=tmp_path)
    assert grouped.grouping.read() == {"c": "cy"}


@pytest.mark.parametrize("name", [GONE, "stored-id"])
def test_a_patient_with_a_stored_and_a_grouped_id_goes_under_both(tmp_path, name):
    ids = ["stored-id", *(f"p{n}" for n in range(1, 24))]
    cohort = write_cohort(tmp_path / "w", shifted_bags(LABELS, 3, shift=2), LABELS, ids=ids)
    slides, cases = [f"slide-{each}" for each in ids], [GONE, *(f"case{n}" for n in range(1, 24))]
    write_table(tmp_path / "y.csv", case_id=cases, slide_id=slides, y=LABELS)
    cohort.pop("labels").unlink()
    tune_here(cohort, labels=tmp_path / "y.csv", set={"C": 1})
    purged = eigenslide.store_delete(patient=name, purge=True, workspace=tmp_path / "w")
    assert purged.slides == {"a": ["slide-stored-id"]}
    assert holding(tmp_path / "w", GONE, "stored-id") == []


def test_another_batchs_slide_of_the_same_name_stays_and_is_listed(tmp_path):
    own_patients(tmp_path, "first", "1").grouping.write({"1": GONE})
    other = own_patients(tmp_path, "second", "1", seed=1)
    purged = eigenslide.store_delete(patient=GONE, purge=True, workspace=tmp_path)
    assert (other.patients(), places(purged)) == (["1"], ["second: 1"])


def test_import_leaves_erased_patients_slides_and_content_out_until_told(tmp_path):
    def bring(patients, bags, **options):
        values = np.concatenate(bags)
        columns = {f"f{number}": column for number, column in enumerate(values.T)}
        write_table(tmp_path / "tiles.csv", patient_id=np.repeat(patients, 5), **columns)
        return eigenslide.import_features(
            tmp_path / "tiles.csv", features="set", workspace=root, **options
        )

    root, bags = tmp_path / "workspace", shifted_bags([0] * 3, 5, shift=0)
    bring([GONE, "bo"], bags[:2])
    eigenslide.store_delete(patient=GONE, purge=True, workspace=root)
    offered = [GONE, "bo", "alias"], [bags[2], bags[1], bags[0]]
    report = bring(*offered)
    assert (report.erased, report.slides_done, report.slides_skipped) == ([GONE, "alias"], 0, 1)
    assert holding(root, GONE, "alias") == []
    assert bring(*offered, readmit=True).slides_done == 2
    assert list(root.glob("store/_eigenslide/erased/*")) == []


def test_a_shared_registry_is_purged_of_this_stores_runs_alone(tmp_path, monkeypatch):
    shared = f"sqlite:///{tmp_path}/shared.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared)
    ids = [f"p{number}" for number in range(24)]
    bags, runs = shifted_bags(LABELS, 5, shift=2), {}
    # The first study's folder gets the files of all runs, as a server's storage would.
    for name in ("theirs", "ours"):
        runs[name] = tune_here(write_cohort(tmp_path / name, bags, LABELS, ids=ids), folds=2).run_id

    def has_p1(name):
        return "p1" in patients_in(tmp_path / "theirs/artifacts" / runs[name], "folds.csv")[0]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://registry")
    unreached = eigenslide.store_delete(patient="p1", purge=True, workspace=tmp_path / "ours")
    assert any("tracking server" in remnant.what for remnant in unreached.beyond_reach)
    assert "p1" not in FeatureStore(tmp_path / "ours/store").open("a").patients()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared)
    purged = eigenslide.store_delete(patient="p1", purge=True, workspace=tmp_path / "ours")
    assert (has_p1("ours"), has_p1("theirs")) == (False, True)
    assert runs["theirs"] in places(purged)
