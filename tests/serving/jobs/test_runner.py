import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from http_servers import finished, local_client, serving
from servers import wait_until
from slide_files import corrupt_tile, tissue, write_tiff


@pytest.fixture(scope="module")
def inbox(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inbox")
    for name in ("a.svs", "b.svs", "TCGA-AA-0001-01Z-00-DX1.svs", "TCGA-AA-0002-01Z-00-DX1.svs"):
        shutil.copy(lab.slides / "s01.svs", folder / name)
    write_tiff(folder / "blank.svs", np.full((900, 900, 3), 243, np.uint8))
    (folder / "broken.svs").write_bytes(b"II*\0")
    (folder / "list.csv").write_text("path\na.svs\n")
    (folder / "leaky").mkdir()
    (folder / "leaky" / "link.svs").symlink_to(lab.slides / "s01.svs")
    return folder


@pytest.fixture(scope="module")
def client(lab, inbox):
    limits = {"most_tiles": 90, "most_upload_gb": 0.005}
    with local_client(lab.model("mean"), workspace=lab.root, slide_root=inbox, **limits) as client:
        yield client


def upload(client, *files, **fields):
    return client.post("/v1/uploads", files=[("slides", file) for file in files], data=fields)


def test_uploaded_slides_are_one_patient_and_leave_no_copy(lab, client):
    content = (lab.slides / "s01.svs").read_bytes()
    alone = client.post("/v1/score/patient", json={"patient_id": "s01"}).json()
    job = finished(
        client, upload(client, ("../one.SVS", content), ("two.svs", content), top_tiles=2)
    )
    answer = job["answer"]
    assert (answer["slides"], answer["tiles"]) == (2, 2 * alone["tiles"])
    assert job["tiles_done"] == job["tiles_total"] == answer["tiles"]
    assert answer["probability"] == pytest.approx(alone["probability"], abs=1e-3)
    assert (
        {tile["slide_id"] for tile in answer["top_tiles"]} == set(job["heatmaps"]) == {"one", "two"}
    )
    wait_until(lambda: not list(lab.root.glob("jobs/*/uploads/*")), patience_s=30)

    path = f"/v1/jobs/{job['id']}"
    assert len(client.get(f"{path}/heatmaps/1.geojson").json()["features"]) == alone["tiles"]
    assert client.get(f"{path}/heatmaps/0.png").content.startswith(b"\x89PNG")
    assert client.delete(path).status_code == 204
    assert client.get(path).status_code == client.get(f"{path}/heatmaps/0.png").status_code == 404


@pytest.mark.parametrize(
    ("slides", "message"),
    [
        (["a.svs", "broken.svs"], "broken.svs"),
        (["a.svs", "b.svs", "TCGA-AA-0001-01Z-00-DX1.svs", "blank.svs"], "limit of 90 tiles"),
        (["TCGA-AA-0001-01Z-00-DX1.svs", "TCGA-AA-0002-01Z-00-DX1.svs"], "one patient"),
        (["."], "several patients"),
        (["leaky"], "outside the server's slide roots"),
    ],
)
def test_a_job_that_cannot_give_the_right_answer_gives_none(client, slides, message):
    job = finished(client, client.post("/v1/jobs", json={"slides": slides}))
    assert (job["state"], job["answer"]) == ("failed", None)
    assert message in job["error"]


def test_a_given_pixel_size_does_not_overrule_a_slides_own(client):
    stored = client.post("/v1/score/patient", json={"patient_id": "s01"}).json()
    job = finished(client, client.post("/v1/jobs", json={"slides": ["a.svs"], "slide_mpp": 0.25}))
    assert job["answer"]["tiles"] == stored["tiles"]


def test_a_slide_with_too_many_damaged_tiles_fails_by_name(client, inbox):
    path = write_tiff(inbox / "damaged.tif", tissue(896, 896), compression="jpeg")
    for x in range(0, 896, 224):
        for y in (0, 448):
            corrupt_tile(path, x + 112, y + 112)
    job = finished(client, client.post("/v1/jobs", json={"slides": ["damaged.tif"]}))
    assert re.match(r"slide 'damaged': \d+ of its 16 tiles are damaged", job["error"])


def test_a_blank_slide_gets_no_score(client):
    answer = finished(client, client.post("/v1/jobs", json={"slides": ["blank.svs"]}))["answer"]
    assert answer["probability"] is None
    assert "too little tissue" in answer["not_scored"]


def test_what_can_be_refused_at_once_is(lab, client):
    named = {str(lab.slides / "s01.svs"): 403, "../x.svs": 403, "no.svs": 404, "list.csv": 422}
    for uri, status in named.items():
        assert client.post("/v1/jobs", json={"slides": [uri]}).status_code == status
    slide = ("a.svs", b"II*\0")
    assert upload(client, ("a.svs", bytes(6_000_000))).status_code == 413
    assert upload(client, ("a.vms", b"\0")).status_code == 415
    assert upload(client, ("a.ndpi", b"[Virtual Microscope Specimen]")).status_code == 415
    assert upload(client, slide, slide).status_code == 422
    assert upload(client, slide, slide_mpp="nan").status_code == 422
    assert upload(client, slide, ("a.geojson", b"{}")).status_code == 422
    assert "eigenslide_jobs_held 0.0" in client.get("/metrics").text


@pytest.mark.slow
def test_a_real_server_outlives_crashes_hang_ups_restarts_and_fuzzing(lab, inbox, tmp_path):
    flags = ("--workspace", lab.root, "--slide-root", inbox, "--jobs", tmp_path / "jobs")
    with serving(lab.model("mean"), *flags) as client:
        accepted = client.post("/v1/jobs", json={"slides": ["a.svs"]})
        server = psutil.Process(client.process.pid)
        readers = wait_until(lambda: [p for p in server.children() if "--pipe" in p.cmdline()])
        readers[0].kill()
        assert "crashed" in finished(client, accepted)["error"]

        with socket.create_connection(("127.0.0.1", client.base_url.port)) as hasty:
            hasty.sendall(
                b"POST /v1/uploads HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n"
                b"Content-Type: multipart/form-data; boundary=x\r\n\r\n--x\r\n"
            )
            wait_until(lambda: "eigenslide_jobs_held 1.0" in client.get("/metrics").text)
        wait_until(lambda: "eigenslide_jobs_held 0.0" in client.get("/metrics").text)
        done = finished(client, client.post("/v1/jobs", json={"slides": ["a.svs"]}))
        interrupted = client.post("/v1/jobs", json={"slides": ["b.svs"]})
        client.process.terminate()
        assert client.process.wait(60) == 0

    with serving(lab.model("mean"), *flags) as client:
        assert client.get(f"/v1/jobs/{done['id']}").json() == done
        resumed = finished(client, interrupted)
        assert resumed["answer"]["probability"] == done["answer"]["probability"]
        fuzz = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"]
        options = ["--checks", "not_a_server_error", "--max-examples", "15", "--seed", "1"]
        subprocess.run([*fuzz, *options, "--phases", "coverage,fuzzing"], cwd=tmp_path, check=True)
        assert 'route="/v1/heatmap",status="404"' in client.get("/metrics").text
