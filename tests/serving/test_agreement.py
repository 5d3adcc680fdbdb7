"""One patient has one score, wherever it is asked for."""

import shutil

import pytest
from command_line import run_json
from fastapi.testclient import TestClient
from http_servers import finished, local_client, mlflow_serving
from tuning_cohorts import write_table

import eigenslide
from eigenslide.store import FeatureStore


@pytest.mark.parametrize(
    "family",
    [
        "mean",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("anchored", "abmil", "mag", "idh1")
        ),
    ],
)
@pytest.mark.usefixtures("ray_session")
def test_the_store_the_slide_http_and_mlflow_agree(lab, family, tmp_path):
    model, where = lab.model(family), {"workspace": lab.root}
    features = eigenslide.models_list(family, **where).versions[0].lineage["features"]
    stored = eigenslide.predict(model, features=features, **where).predictions
    assert len({each.probability for each in stored}) > 1
    vectors = FeatureStore(lab.root / "store").open(features).bag("s03").features.tolist()

    scores = [eigenslide.predict(model, lab.slides / "s03.svs", **where).predictions[0].probability]
    with local_client(model, slide_root=lab.slides, **where) as client:
        job = finished(client, client.post("/v1/jobs", json={"slides": ["s03.svs"]}))
        posted = {
            "vectors": vectors,
            "recipe": client.get("/v1/model").json()["recipe_fingerprint"],
        }
        answers = [
            job["answer"],
            client.post("/v1/score/patient", json={"patient_id": "s03"}).json(),
            client.post("/v1/score/vectors", json=posted).json(),
        ]
    scores += [answer["probability"] for answer in answers]

    eigenslide.models_export(model, tmp_path / "model", **where)
    rows = {
        "dataframe_records": [{"patient_id": "s03", "vector": [*map(float, v)]} for v in vectors]
    }
    with (mlflow_serving if family == "anchored" else mlflows_app)(tmp_path / "model") as client:
        scores.append(
            client.post("/invocations", json=rows).json()["predictions"][0]["probability"]
        )
        rows["dataframe_records"][1:] = []
        assert (
            client.post("/invocations", json=rows).json()["predictions"][0]["probability"] is None
        )
    assert scores == pytest.approx([stored[3].probability] * 5, abs=1e-3)


def mlflows_app(folder):
    """What `mlflow models serve` runs, without the seconds that its process takes to start."""
    from mlflow.pyfunc import load_model, scoring_server

    return TestClient(scoring_server.init(load_model(str(folder))))


@pytest.mark.slow
def test_an_export_with_its_encoder_scores_a_slide_with_nothing_else(lab, tiny_encoder, tmp_path):
    model, where = lab.model("mean"), {"workspace": lab.root}
    expected = eigenslide.predict(model, features="vectors", **where).predictions[3].probability
    eigenslide.models_export(model, tmp_path / "model", with_encoder=True, **where)
    hidden = shutil.move(tiny_encoder, tmp_path / "hidden")
    try:
        bare = {"EIGENSLIDE_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
        result = run_json("predict", "model", lab.slides / "s03.svs", cwd=tmp_path, env=bare)
    finally:
        shutil.move(hidden, tiny_encoder)
    assert result["predictions"][0]["probability"] == pytest.approx(expected, abs=1e-3)
    assert result["version"] == 1


@pytest.mark.usefixtures("ray_session")
@pytest.mark.slow
def test_a_survival_model_gives_one_risk_from_the_store_the_slide_http_and_mlflow(lab, tmp_path):
    ids, where = list(lab.planted), {"workspace": lab.root}
    months = [3 + n % 5 if n % 2 else 30 + n for n in range(16)]
    write_table(
        table := tmp_path / "t.csv",
        id=ids,
        months=months,
        dead=["yes"] * 13 + ["no"] * 3,
        age=range(50, 66),
    )
    options = {"target": "months", "event_column": "dead", "covariate": "age", "model": "os"}
    model = lab.tune("mean", labels=table, **options).model_uri
    asked = where | {"clinical": table, "horizon": 6}
    stored = eigenslide.predict(model, features="vectors", **asked).predictions
    assert stored[3].risk > stored[2].risk
    answers = [dict(eigenslide.predict(model, lab.slides / "s03.svs", **asked).predictions[0])]
    vectors = FeatureStore(lab.root / "store").open("vectors").bag("s03").features.tolist()
    with local_client(model, slide_root=lab.slides, allow_missing_recipe=True, **where) as client:
        known, text = (
            {"covariates": {"age": 53}, "horizons": [6]},
            {"covariates": '{"age": 53}', "horizons": "6"},
        )
        upload = {"slides": ("s03.svs", (lab.slides / "s03.svs").read_bytes())}
        answers += [
            finished(client, client.post("/v1/uploads", files=upload, data=text))["answer"],
            client.post("/v1/score/patient", json={"patient_id": "s03", **known}).json(),
            client.post("/v1/score/vectors", json={"vectors": vectors, **known}).json(),
            client.post("/v1/score/vectors", json={"vectors": vectors}, params=text).json(),
        ]
    for answer in answers:
        assert answer.get("risk") == pytest.approx(stored[3].risk, abs=5e-3), answer
        assert answer["survival"] == pytest.approx(stored[3].survival, abs=1e-3)
    eigenslide.models_export(model, tmp_path / "model", **where)
    rows = [{"patient_id": "s03", "vector": [*map(float, v)], "age": 53} for v in vectors]
    with mlflows_app(tmp_path / "model") as client:
        (theirs,) = client.post("/invocations", json={"dataframe_records": rows}).json()[
            "predictions"
        ]
    assert theirs["risk"] == pytest.approx(stored[3].risk)
