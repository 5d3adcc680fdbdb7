"""The commands in infra/, word for word, with processes in place of containers.

PostgreSQL and MLflow are real. moto stands in for the S3 server, and two short scripts for Slurm.
"""

import json
import re
import secrets
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from own_machine import can_isolate, own_machine
from servers import wait_until
from slide_files import scene, write_tiff
from tuning_cohorts import write_table

INFRA = Path(__file__).parents[2] / "infra"
POSTGRES = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
SECRET = secrets.token_hex(16)
SLIDES = 16

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_isolate(), reason="needs root, ip and namespaces"),
]


def compose_services():
    text = re.sub(r"\$\{\w+:-(\w+)\}", r"\1", (INFRA / "compose.yaml").read_text())
    return yaml.safe_load(re.sub(r"\$\{\w+:\?\}", SECRET, text))["services"]


def kuberay(name):
    return yaml.safe_load((INFRA / "kuberay" / f"{name}.yaml").read_text())["spec"]


def write_study(folder, encoder):
    (folder / "slides").mkdir(parents=True)
    for number in range(SLIDES):
        corner = 400 + 20 * number
        pixels = scene()[corner : corner + 128, corner : corner + 128]
        write_tiff(folder / f"slides/s{number}.svs", pixels)
    ids, split = [f"s{n}" for n in range(SLIDES)], ["test"] * 4 + ["train"] * (SLIDES - 4)
    write_table(folder / "y.csv", patient_id=ids, y=[0, 1] * (SLIDES // 2), split=split)
    embed = {"source": "slides", "encoder": encoder, "features": "set", "tile_px": 32}
    tune = {"labels": "y.csv", "target": "y", "split_column": "split", "model": "msi"}
    quick = {"aggregator": "mean", "set": {"C": 1}, "folds": 2, "bootstraps": 50, "report": False}
    study = {"embed": embed | {"keep_background": True}, "tune": tune | quick}
    (folder / "study.yaml").write_text(json.dumps(study))


def start_postgres(machine):
    # PostgreSQL refuses to run as root, which in a user namespace we aren't.
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    (machine.home / "password").write_text(SECRET)
    access = ["--username", "mlflow", "--pwfile", "password", "--auth", "scram-sha-256"]
    machine.run([*as_user, POSTGRES / "initdb", "--no-sync", *access, "database"])
    machine.start([*as_user, POSTGRES / "postgres", "-D", "database", "-k", ""])
    create = [POSTGRES / "createdb", "--host", "postgres", "--username", "mlflow", "mlflow"]
    wait_until(lambda: machine.succeeds(create, {"PGPASSWORD": SECRET}), every_s=0.5, patience_s=60)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tiny_encoder):
    """The Compose file's services, after the RayJob's entry point has run on them."""
    if POSTGRES is None:
        pytest.skip("needs PostgreSQL")
    home, services = tmp_path_factory.mktemp("stack"), compose_services()
    write_study(home / "study", tiny_encoder)
    with own_machine(home, services) as machine:

        def start(name, **env):
            return machine.start(services[name]["command"], services[name]["environment"] | env)

        machine.start("moto_server --port 8333")
        start_postgres(machine)
        assert start("bucket").wait() == 0
        start("mlflow")
        start("ray-head")
        start("ray-worker", RAY_OVERRIDE_RESOURCES='{"CPU": 2}')
        machine.wait_for("http://mlflow:5000/health")
        wait_until(lambda: (home / "log").read_text().count("Ray runtime started") == 2)
        client = services["ray-head"]["environment"]
        submit = "ray job submit --address http://127.0.0.1:8265 --"
        assert "Registered" in machine.run(f"{submit} {kuberay('job')['entrypoint']}", client)

        def eigenslide(words):
            return json.loads(
                machine.run(f"eigenslide {words} --store s3://lab/store --json", client)
            )

        def ask(url, body=None, token=SECRET):
            curl = ["curl", "--silent", "--oauth2-bearer", token, url]
            return json.loads(machine.run([*curl, "--json", json.dumps(body)] if body else curl))

        # The labels are arbitrary, so the model has no claim to be champion.
        eigenslide("models promote models:/msi/1 --force")
        stored = eigenslide("predict models:/msi@champion --features set")["predictions"][0]
        yield SimpleNamespace(
            machine=machine,
            start=start,
            client=client,
            eigenslide=eigenslide,
            ask=ask,
            stored=stored,
        )


def test_the_served_model_follows_a_promotion_in_mlflow_on_postgresql(stack):
    stack.start("serve")
    assert stack.eigenslide("run study/study.yaml")["tune"]["alias"] == "challenger"
    stack.machine.wait_for("http://serve:8080/readyz")
    answer = stack.ask("http://serve:8080/v1/score/patient", {"patient_id": "s0"})
    assert (answer["version"], answer["probability"]) == (1, stack.stored["probability"])
    stack.eigenslide("models promote msi --force")
    wait_until(lambda: stack.ask("http://serve:8080/v1/model")["version"] == 2, every_s=0.5)


def test_the_app_answers_under_ray_serve(stack):
    machine, url = stack.machine, "http://127.0.0.1:8000"
    config = yaml.safe_load(kuberay("service")["serveConfigV2"])
    (app,) = config["applications"]
    app["deployments"][0]["ray_actor_options"]["num_cpus"] = 0
    app["runtime_env"] = {"env_vars": {"EIGENSLIDE_TOKEN": SECRET}}
    (machine.home / "serve.yaml").write_text(yaml.safe_dump(config))
    machine.run("serve deploy serve.yaml", stack.client)
    copy = (
        "import boto3; boto3.client('s3').upload_file('study/slides/s0.svs', 'lab', 'slides/a.svs')"
    )
    machine.run(["python", "-c", copy], stack.client)
    machine.wait_for(f"{url}/readyz")

    assert "token" in stack.ask(f"{url}/v1/model", token="wrong")["detail"]
    job = stack.ask(f"{url}/v1/jobs", {"slides": ["s3://lab/slides/a.svs"]})
    job_url = f"{url}/v1/jobs/{job['id']}"
    wait_until(lambda: stack.ask(job_url)["state"] in ("done", "failed"), every_s=0.5)
    answers = (
        stack.ask(job_url)["answer"],
        stack.ask(f"{url}/v1/score/patient", {"patient_id": "s0"}),
    )
    expected = [stack.stored["probability"]] * 2
    assert [answer["probability"] for answer in answers] == pytest.approx(expected, abs=1e-3)


def test_the_slurm_script_runs_a_command_on_all_its_nodes(tmp_path, tiny_encoder):
    write_study(tmp_path / "study", tiny_encoder)
    stand_ins = {"scontrol": "printf 'node1\\nnode2\\n'", "srun": 'shift 8; exec "$@"'}
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_PER_TASK": "1",
    }
    script = shutil.copy(INFRA / "eigenslide.sbatch", tmp_path)
    words = (
        f"embed study/slides --features a --encoder {tiny_encoder} --tile-px 32 --keep-background"
    )
    with own_machine(tmp_path, ["node1", "node2"]) as machine:
        printed = machine.run(["sh", "-c", f'PATH="$PWD:$PATH" {script} {words} --json'], slurm)
        assert not machine.succeeds("pgrep -x raylet")
    (result,) = [line for line in printed.splitlines() if line.startswith("{")]
    assert json.loads(result)["slides_done"] == SLIDES
