"""The demo, run as a user runs it, and what its model then predicts."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from command_line import run_command
from http_servers import WITH_SCRIPTS
from servers import free_port
from traced_network import addresses, can_trace, traced

import eigenslide
from eigenslide.store import FeatureStore

pytestmark = pytest.mark.slow

MODEL = "models:/demo@champion"
# Libraries hold their telemetry back under these, which would hide what the product does itself.
SWITCHES = ("RAY_", "MLFLOW_", "DO_NOT_TRACK", "CI", "PYTEST_", "HF_HUB_", "AWS_")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("demo"), tmp_path_factory.mktemp("home")
    log = tmp_path_factory.mktemp("trace") / "calls"
    unset = [word for name in os.environ if name.startswith(SWITCHES) for word in ("-u", name)]
    prefix = [*traced(log), "env", *unset] if can_trace() else []
    fresh = {"HOME": str(home), "EIGENSLIDE_CACHE": str(home / "cache")}
    finished = run_command("demo", cwd=folder, prefix=prefix, env=fresh)
    assert finished.returncode == 0, finished.stderr
    workspace = folder / "eigenslide-workspace"
    return SimpleNamespace(finished=finished, folder=folder, workspace=workspace, log=log)


def test_it_prints_the_winner_and_no_noise(demo):
    assert "models:/demo" in demo.finished.stdout
    assert "AUROC" in demo.finished.stdout
    assert "Try next" in demo.finished.stdout
    for noise in ("INFO", "WARNING", "Warning", "ray", "mlflow", "alembic", "leaked"):
        assert noise not in demo.finished.stderr
    assert list(demo.folder.iterdir()) == [demo.workspace]


@pytest.mark.skipif(not can_trace(), reason="needs strace, ip and network namespaces")
def test_it_contacts_nothing_and_listens_on_loopback_alone(demo, tmp_path):
    used = addresses(demo.log)
    assert used
    assert [address for address in used if not address.is_loopback] == []

    careless = "import socket; socket.create_server(('', 0))"
    subprocess.run([*traced(tmp_path / "calls"), sys.executable, "-c", careless], check=True)
    assert [str(address) for address in addresses(tmp_path / "calls")] == ["0.0.0.0"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_tutorial_goes_from_the_demos_slides_to_an_endpoint(demo, tmp_path):
    page = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).replace("8000", str(free_port()))
    (tmp_path / "eigenslide-workspace").symlink_to(demo.workspace)
    command = ["timeout", "400", "bash", "-ec", script]
    subprocess.run(command, cwd=tmp_path, env=os.environ | WITH_SCRIPTS, check=True)

    folder = tmp_path / "tutorial"
    for named in re.findall(r"`([\w/-]+\.(?:html|png))`", page):
        assert (folder / named).exists()
    answer = json.loads((folder / "job.json").read_text())["answer"]
    (row,) = csv.DictReader((folder / "scores.csv").read_text().splitlines())
    assert answer["version"] == 2
    assert answer["image_probability"] == pytest.approx(float(row["image_probability"]), abs=1e-3)


def predict(demo, *source, **settings):
    clinical = demo.workspace / "demo" / "clinical.csv"
    return eigenslide.predict(
        MODEL, *source, clinical=clinical, workspace=demo.workspace, **settings
    )


def test_the_model_finds_the_planted_signal(demo, tmp_path):
    predict(demo, features="demo", out=tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open(encoding="utf-8") as file:
        held_out = list(csv.DictReader(file))[:12]
    planted = [float(row["image_probability"]) for row in held_out[::3]]
    others = [float(row["image_probability"]) for n, row in enumerate(held_out) if n % 3]
    assert min(planted) > max(others)
    assert {row["prediction"] for row in held_out} == {"MSI", "MSS"}


@pytest.mark.usefixtures("ray_session")
def test_a_raw_slide_scores_as_its_stored_vectors_do(demo, tmp_path):
    stored = {p.patient_id: p for p in predict(demo, features="demo").predictions}
    for name in ("synthetic-00.svs", "synthetic-01.svs"):
        shutil.copy(demo.workspace / "demo" / "slides" / name, tmp_path)
    (tmp_path / "broken.svs").write_bytes(b"II*\0")
    report = predict(demo, tmp_path)
    assert [p.patient_id for p in report.predictions] == ["synthetic-00", "synthetic-01"]
    for raw in report.predictions:
        assert raw.probability == pytest.approx(stored[raw.patient_id].probability, abs=1e-3)
    assert [failure.slide_id for failure in report.failures] == ["broken"]
    assert FeatureStore(demo.workspace / "store").names() == ["demo"]
