"""The routes that answer at once, and the server as a process."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pyarrow as pa
import pytest
import uvicorn
from command_line import invoke
from http_servers import ARROW, arrow_stream, local_client, serving
from servers import wait_until
from tuning_cohorts import RECIPE, WIDTH, shifted_bags, tune_here, write_cohort

import eigenslide
from eigenslide.store import FeatureStore, Recipe, SlideRecord

MODEL, UNNAMED, PATIENT = "models:/m@champion", "/v1/score/vectors", "/v1/score/patient"
VECTORS = f"{UNNAMED}?recipe={RECIPE.fingerprint()}"
LABELS = np.arange(40) % 2
BAGS = shifted_bags(LABELS, 20, shift=1)
ROW = [0.0] * WIDTH
TOKEN = "a-token-for-the-tests"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    cohort = write_cohort(root, BAGS, LABELS, side=["left", "right"] * 20)
    for value in (1, 100):
        tune_here(cohort, side_column="side", prior="factors", set={"C": value}, bootstraps=50)
    foreign = Recipe(width=WIDTH, imported={"from": "elsewhere"})
    write_cohort(root, BAGS[:1], LABELS[:1], name="foreign", recipe=foreign)
    with local_client(MODEL, workspace=root, most_vectors_mb=0.05, most_tiles=100) as client:
        yield SimpleNamespace(root=root, client=client, store=FeatureStore(root / "store"))


def test_an_answer_is_whole_and_the_same_from_the_store_json_and_arrow(study):
    client = study.client
    stored = client.post(PATIENT, json={"patient_id": "a0001", "clinical_value": "Rectum"}).json()
    assert stored["probability"] == pytest.approx(0.1 * stored["image_probability"])
    assert stored["prediction"] == str(int(stored["probability"] >= stored["threshold"]))
    assert (stored["version"], stored["tiles"], stored["slides"]) == (1, 20, 1)
    assert (stored["clinical_absent"], stored["unlike_training"]) == (False, False)
    top = [tile["index"] for tile in stored["top_tiles"]]
    assert BAGS[1][top, 1].mean() > BAGS[1][:, 1].mean() + 0.5

    body = {"vectors": BAGS[1].tolist(), "coords": [[n, 7] for n in range(20)]}
    posted = client.post(VECTORS, json=body | {"clinical_value": "left"}).json()
    rows = study.store.open("a").table().to_table(filter="patient_id = 'a0001'")
    streamed = client.post(UNNAMED, content=arrow_stream(rows), headers=ARROW).json()
    assert posted["probability"] == pytest.approx(stored["probability"], abs=1e-6)
    assert [(tile["x"], tile["y"]) for tile in posted["top_tiles"]] == [(n, 7) for n in top]
    assert streamed["probability"] == pytest.approx(stored["image_probability"])
    assert streamed["clinical_absent"]


def test_strange_tissue_is_flagged_and_too_little_gets_no_score(study):
    assert study.client.post(VECTORS, json={"vectors": (BAGS[0] + 3).tolist()}).json()[
        "unlike_training"
    ]
    for vectors in ([], [ROW] * 4):
        answer = study.client.post(VECTORS, json={"vectors": vectors}).json()
        assert (answer["probability"], answer["prediction"]) == (None, None)
        assert answer["not_scored"].endswith("a score needs 5")


def test_the_server_sees_what_others_add_to_the_store(study):
    features, asked = study.store.open("a"), {"patient_id": "=late"}
    assert study.client.post(PATIENT, json=asked).status_code == 404
    record = SlideRecord(slide_id="late", patient_id="=late")
    features.add([(record, BAGS[0], np.zeros((20, 2), int))])
    assert study.client.post(PATIENT, json=asked).json()["probability"] > 0
    eigenslide.predict(MODEL, features="a", out=study.root / "scores.csv", workspace=study.root)
    assert "\n'=late," in (study.root / "scores.csv").read_text()
    features.outcomes.add([record.model_copy(update={"slide_id": "later", "state": "failed"})])
    assert "failed" in study.client.post(PATIENT, json=asked).json()["not_scored"]


def test_a_set_that_is_made_again_is_opened_again(study):
    asked = {"patient_id": "again0000", "features": "again"}
    foreign = study.store.open("foreign").recipe
    for bag, recipe, status in ((0, RECIPE, 200), (1, RECIPE, 200), (0, foreign, 422)):
        write_cohort(study.root, [BAGS[bag]], [0], name="again", recipe=recipe)
        response = study.client.post(PATIENT, json=asked)
        assert response.status_code == status
        assert status != 200 or response.json()["prediction"] == str(bag)
        eigenslide.store_delete(features="again", whole_set=True, workspace=study.root)
        assert study.client.post(PATIENT, json=asked).status_code == 404


def stream(rows, **options):
    return {"content": arrow_stream(pa.table(rows), **options), "headers": ARROW}


def raw(text):
    return {"content": text, "headers": {"Content-Type": "application/json"}}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (VECTORS, raw("[" * 60_000), 413, "limit of 50,000 bytes"),
        (VECTORS, raw(iter([b" " * 30_000] * 2)), 413, "limit of 50,000 bytes"),
        (VECTORS, {"json": {"vectors": [ROW] * 101}}, 413, "the limit is 100"),
        (VECTORS, raw('{"vectors": [[1,'), 422, "can't be read"),
        (VECTORS, raw('{"vectors": ' + "[" * 40_000), 422, "can't be read"),
        (VECTORS, raw(""), 422, "can't be read"),
        (VECTORS, raw("null"), 422, ""),
        (VECTORS, raw('{"vectors": []} null'), 422, ""),
        (VECTORS, raw(json.dumps({"vectors": [[np.nan] * WIDTH]})), 422, "NaN"),
        (VECTORS, {"json": {"vectors": [[1e6] * WIDTH]}}, 422, "beyond half precision"),
        (VECTORS, {"json": {"vectors": [[None] * WIDTH]}}, 422, "null"),
        (VECTORS, {"json": {"vectors": [ROW, [1.0]]}}, 422, "must hold 8 values, but one holds 1"),
        (VECTORS, {"json": {"vectors": [ROW], "coords": []}}, 422, "but 0 coordinates"),
        (VECTORS, {"json": {"vectors": [ROW], "side": "left"}}, 422, "unknown field"),
        (UNNAMED, {"json": {"vectors": [ROW], "recipe": "other"}}, 422, "made by recipe other"),
        (VECTORS, {"json": {"vectors": [ROW], "recipe": "other"}}, 422, "recipe is given twice"),
        (f"{VECTORS}&top_tiles=1&top_tiles=2", {"json": {"vectors": []}}, 422, "given twice"),
        (VECTORS, {"json": {"vectors": [], "coords": [[0, 0]] * 5000}}, 413, "many coordinates"),
        (VECTORS, {"json": {"vectors": ROW}}, 422, "a list of lists of numbers"),
        (VECTORS, {"json": {"vectors": [[ROW]]}}, 422, "a list of lists of numbers"),
        (VECTORS, {"json": {"vectors": [["]"]]}}, 422, "a list of lists of numbers"),
        (VECTORS, {"json": {"coords": {"vectors": [ROW]}}}, 422, "coords"),
        (VECTORS, raw(f'{{"vectors": [{ROW},]}}'), 422, "can't be read"),
        (VECTORS, raw(f'{{"vectors": [], "vectors": [{ROW}]}}'), 422, "can't be read"),
        (VECTORS, {"json": {"vectors": [ROW], "top_tiles": -1}}, 422, "top_tiles"),
        (VECTORS, {"content": "x"}, 415, "Content-Type"),
        (VECTORS, {"content": b"junk" * 9, "headers": ARROW}, 422, "can't be read"),
        (VECTORS, stream({"v": [ROW]}), 422, "one column 'vector'"),
        (VECTORS, stream({"vector": ["text"]}), 422, "list of numbers"),
        (VECTORS, stream({"vector": [ROW]}, compression="zstd"), 422, "without compression"),
        (VECTORS, stream({"vector": [ROW] * 2, "patient_id": [1, 2]}), 422, "several patients"),
        (PATIENT, raw('{"patient_id": NaN, "\\ud800": 1}'), 422, ""),
        (PATIENT, {"json": {"patient_id": "a' OR 1=1"}}, 404, "no patient"),
        (PATIENT, {"json": {"patient_id": "a0000", "features": "../a"}}, 404, "no feature set"),
        (
            PATIENT,
            {"json": {"patient_id": "foreign0000", "features": "foreign"}},
            422,
            "wasn't made",
        ),
        (PATIENT, {"json": {"patient_id": "a0000", "clinical_value": "knee"}}, 422, "'knee'"),
        (PATIENT, {"json": {"patient_id": "a0000"}, "headers": {"Host": "a.test"}}, 403, "only"),
        (PATIENT, {"json": {}, "headers": {"Origin": "http://a.test"}}, 403, "only programs"),
        ("/v1/jobs", {"json": {"slides": ["a.svs"]}}, 403, "--slide-root"),
        ("/v1/uploads", {"files": {"slides": ("a.svs", b"\0")}}, 422, "imported features"),
        ("/v1/heatmap", {"json": {"slide_id": "slide-a0000"}}, 422, "without their places"),
    ],
)
def test_a_bad_request_gets_its_status_and_a_reason(study, path, body, status, message):
    response = study.client.post(path, **body)
    assert response.status_code == status, response.text
    assert message in response.json()["detail"]


def test_rows_of_a_foreign_feature_set_are_refused(study):
    body = arrow_stream(study.store.open("foreign").table().to_table())
    assert "made by recipe" in study.client.post(UNNAMED, content=body, headers=ARROW).text


def test_vectors_without_a_recipe_are_scored_only_if_that_is_allowed(study):
    vectors, allow = {"vectors": BAGS[1].tolist()}, {"allow_missing_recipe": True}
    right = study.client.post(VECTORS, json=vectors).json()["probability"]
    assert study.client.post(UNNAMED, json=vectors | allow).json()["probability"] == right
    with local_client(MODEL, workspace=study.root, **allow) as lenient:
        for body in ({"json": vectors}, stream({"vector": vectors["vectors"]})):
            refused = study.client.post(UNNAMED, **body)
            assert refused.status_code == 422
            for advice in ("/v1/model", "allow_missing_recipe=true", "--allow-missing-recipe"):
                assert advice in refused.json()["detail"]
            assert study.client.post(UNNAMED, params=allow, **body).json()["probability"] == right
            assert lenient.post(UNNAMED, **body).json()["probability"] == right
            foreign = lenient.post(UNNAMED, params=allow | {"recipe": "other"}, **body)
            assert "made by recipe other" in foreign.text


def test_the_layout_of_a_json_body_does_not_matter(study):
    body = {"coords": [[n, 7] for n in range(20)], "vectors": BAGS[1].tolist(), "top_tiles": 2}
    plain = study.client.post(VECTORS, json=body).raise_for_status().json()
    assert study.client.post(VECTORS, **raw(json.dumps(body, indent=4))).json() == plain


@pytest.mark.parametrize("token", ["", "short"])
def test_another_address_needs_a_token(tmp_path, monkeypatch, token):
    monkeypatch.setenv("EIGENSLIDE_TOKEN", token)
    refused = invoke("serve", MODEL, "--host", "192.0.2.1", cwd=tmp_path, status=2)
    assert "EIGENSLIDE_TOKEN" in refused.stderr


def test_serve_answers_only_those_who_send_its_token(study, monkeypatch):
    monkeypatch.setenv("EIGENSLIDE_TOKEN", TOKEN)
    statuses, run = [], uvicorn.Server.run

    def ask_and_stop(server, port):
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                for token in ("other", TOKEN):
                    headers = {"Authorization": f"Bearer {token}"}
                    statuses.append(
                        client.get("/v1/model", headers=headers, timeout=60).status_code
                    )
        finally:
            server.should_exit = True

    def run_with_a_client(server, sockets):
        with ThreadPoolExecutor() as pool:
            pool.submit(ask_and_stop, server, sockets[0].getsockname()[1])
            run(server, sockets)

    monkeypatch.setattr(uvicorn.Server, "run", run_with_a_client)
    served = invoke("serve", MODEL, "--port", 0, "--workspace", study.root, cwd=study.root)
    assert statuses == [401, 200]
    assert "http://127.0.0.1:" in served.stderr


@pytest.mark.slow
def test_the_server_checks_tokens_swaps_models_and_tells_nobody_about_patients(study, tmp_path):
    root, asked = shutil.copytree(study.root, tmp_path / "copy"), {"patient_id": "a0007"}
    flags, env = ("--workspace", root, "--poll-s", "0.1"), {"EIGENSLIDE_TOKEN": TOKEN}
    with (tmp_path / "log").open("w") as log, serving(MODEL, *flags, env=env, log=log) as client:
        assert client.get("/readyz").is_success
        for wrong in ({}, {"Authorization": "Bearer other"}):
            assert client.post(PATIENT, json=asked, headers=wrong).status_code == 401
            assert client.get("/metrics", headers=wrong).status_code == 401
        client.headers["Authorization"] = f"Bearer {TOKEN}"

        def ask_until_swapped():
            answers = []
            wait_until(
                lambda: (
                    answers.append(client.post(PATIENT, json=asked).raise_for_status().json())
                    or answers[-1]["version"] == 2
                ),
                every_s=0,
            )
            return {(answer["version"], answer["probability"]) for answer in answers}

        with ThreadPoolExecutor() as pool:
            askers = [pool.submit(ask_until_swapped) for _ in range(2)]
            eigenslide.models_promote("m", force=True, workspace=root)
        first, second = sorted(set().union(*(asker.result() for asker in askers)))
        assert first[1] != second[1]

        eigenslide.models_rollback("m", workspace=root)
        wait_until(lambda: client.get("/v1/model").json()["version"] == 1)
        eigenslide.models_promote("models:/m/2", force=True, workspace=root)
        wait_until(lambda: (tmp_path / "log").read_text().count("now serving m version 2") == 2)

        client.get("/a0007?a0007")
        client.post(PATIENT, json={"patient_id": "a0007x"})
        metrics = client.get("/metrics").text
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(30) == 0
    assert 'eigenslide_model_info{model="m",version="2"}' in metrics
    assert f'eigenslide_requests_total{{route="{PATIENT}",status="404"}} 1.0' in metrics
    assert "a0007" not in metrics + (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()
