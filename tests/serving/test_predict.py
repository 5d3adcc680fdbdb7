"""Which slides make a patient when a model is used."""

import csv
import shutil

import numpy as np
import pytest
from http_servers import finished, local_client
from tuning_cohorts import RECIPE, shifted_bags, tune_here, write_table

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore, SlideRecord

MODEL = "models:/m@champion"
LABELS = np.arange(30) % 2


def store_slides(root, name, patient_of, labels, *, seed=0):
    bags = shifted_bags(labels, 8, shift=2, seed=seed)
    FeatureStore(root / "store").create(name, RECIPE).add(
        (SlideRecord(slide_id=slide, patient_id=patient), bag, np.zeros((8, 2), int))
        for (slide, patient), bag in zip(patient_of.items(), bags, strict=True)
    )
    return {"workspace": root, "features": name}


def test_a_model_tuned_with_a_slide_table_scores_patients(tmp_path):
    slides, patients = [f"s{n:02}" for n in range(60)], [f"P{n:02}" for n in range(30)]
    known = store_slides(tmp_path, "a", dict(zip(slides, slides, strict=True)), LABELS.repeat(2))
    write_table(tmp_path / "y.csv", PATIENT=patients, y=LABELS)
    write_table(tmp_path / "s.csv", PATIENT=np.repeat(patients, 2), FILENAME=slides)
    tune_here(known, labels=tmp_path / "y.csv", target="y", slide_table=tmp_path / "s.csv")
    scored = eigenslide.predict(MODEL, **known).predictions
    assert [(p.patient_id, p.slides, p.trained_on) for p in scored] == [
        (p, 2, True) for p in patients
    ]

    write_table(shifted := tmp_path / "shifted.csv", PATIENT=["P01"], FILENAME=["s00"])
    with pytest.raises(InputError, match="from patient 'P00' to 'P01'"):
        eigenslide.predict(MODEL, **known, slide_table=shifted)

    new = store_slides(tmp_path, "b", {s: s for s in "xyz"}, [1, 1, 0], seed=1)
    with pytest.raises(InputError, match=r"whose slide this is.*--slide-table"):
        eigenslide.predict(MODEL, **new)
    assert len(eigenslide.predict(MODEL, **new, slides_are_patients=True).predictions) == 3
    write_table(table := tmp_path / "new.csv", PATIENT="QQ", FILENAME=["x.h5", "y.h5"])
    report = eigenslide.predict(MODEL, **new, slide_table=table, out=tmp_path / "out.csv")
    assert [failure.slide_id for failure in report.failures] == ["z"]
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["patient_id"], row["slides"], row["trained_on"]) == ("Q", "2", "False")

    with local_client(MODEL, workspace=tmp_path, slide_table=table) as client:
        answers = [
            client.post("/v1/score/patient", json={"patient_id": p, "features": name}).json()
            for p, name in (("P03", "a"), ("Q", "b"), ("z", "b"))
        ]
    expected = [scored[3].probability, report.predictions[0].probability, None]
    assert [answer["probability"] for answer in answers] == expected
    assert "--slide-table" in answers[2]["not_scored"]


def test_a_model_of_diagnostic_slides_scores_no_others(tmp_path):
    patients = [f"TCGA-ZZ-{n:04}" for n in range(30)]
    slides = {f"{p}-{kind}": p for p in patients for kind in ("01Z-00-DX1", "11A-01-BS1")}
    slides["TCGA-ZZ-0099-01A-01-TS1"] = "TCGA-ZZ-0099"
    stored = store_slides(tmp_path, "a", slides, [*LABELS.repeat(2), 0])
    write_table(tmp_path / "y.csv", patient_id=patients, y=LABELS)
    notes = tune_here(stored, labels=tmp_path / "y.csv", target="y").notes
    assert any("a normal slide, where diagnostic ones are used (30)" in note for note in notes)
    report = eigenslide.predict(MODEL, **stored)
    assert [(p.patient_id, p.slides) for p in report.predictions] == [(p, 1) for p in patients]
    assert len(report.left_out) == 31
    assert eigenslide.predict(MODEL, **stored, slide_type="all").predictions[0].slides == 2
    with local_client(MODEL, workspace=tmp_path) as client:
        refused = client.post("/v1/score/patient", json={"patient_id": "TCGA-ZZ-0099"})
    assert (refused.status_code, "frozen" in refused.text) == (404, True)


@pytest.mark.usefixtures("ray_session")
@pytest.mark.slow
def test_a_new_slide_joins_the_patients_stored_ones(lab, tmp_path):
    model, where = lab.model("mean"), {"workspace": lab.root, "store": tmp_path / "store"}
    for name, original in {"a/P_1": "s01", "a/Q_1": "s02", "b/P_2": "s03"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(lab.slides / f"{original}.svs", tmp_path / f"{name}.svs")
    write_table(table := tmp_path / "t.csv", slide_id=["P_1", "Q_1", "P_2"], case_id="PQP")
    eigenslide.predict(model, tmp_path / "a", features="new", slide_table=table, **where)
    (later,) = eigenslide.predict(
        model, tmp_path / "b", features="new", slide_table=table, **where
    ).predictions
    assert later == eigenslide.predict(model, features="new", **where).predictions[0]
    assert (later.patient_id, later.slides, later.trained_on) == ("P", 2, True)

    with local_client(model, slide_root=tmp_path, slide_table=table, **where) as client:
        one, two = (
            finished(client, client.post("/v1/jobs", json={"slides": slides}))
            for slides in (["a/P_1.svs", "b/P_2.svs"], ["a/P_1.svs", "a/Q_1.svs"])
        )
    assert one["answer"]["probability"] == pytest.approx(later.probability, abs=1e-3)
    assert one["answer"]["trained_on"]
    assert "one patient" in two["error"]
