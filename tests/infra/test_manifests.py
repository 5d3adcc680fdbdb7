"""The files in infra/, as files. `test_deployment.py` runs their commands."""

import re
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml

from eigenslide.core.settings import WorkspaceSettings
from eigenslide.serving.settings import AppSettings
from eigenslide.training.study.run import read_study

INFRA = Path(__file__).parents[2] / "infra"


def manifest(name):
    return yaml.safe_load((INFRA / "kuberay" / f"{name}.yaml").read_text())


def closed(schema):
    """Kubernetes drops a misspelt key without a word, so here it is an error."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items() if key != "properties"}
    if "properties" in schema:
        inner["properties"] = {key: closed(value) for key, value in schema["properties"].items()}
        inner.setdefault("additionalProperties", False)
    return inner


@pytest.mark.parametrize("name", ["cluster", "job", "service"])
def test_kuberay_takes_the_manifest(real_data, name):
    text = (real_data / "kuberay" / f"ray.io_ray{name}s.yaml").read_text()
    definition, ours = yaml.load(text, yaml.CSafeLoader)["spec"], manifest(name)
    (served,) = [each for each in definition["versions"] if each["name"] == "v1"]
    validator = jsonschema.Draft4Validator(closed(served["schema"]["openAPIV3Schema"]))
    assert (ours["apiVersion"], ours["kind"]) == ("ray.io/v1", definition["names"]["kind"])
    validator.validate(ours)
    ours["spec"]["misspelt"] = 1
    assert not validator.is_valid(ours)


def test_the_study_and_the_apps_arguments_are_valid(tmp_path):
    from ray.serve.schema import ServeDeploySchema

    *_, study = yaml.safe_load_all((INFRA / "kuberay/settings.yaml").read_text())
    (tmp_path / "study.yaml").write_text(study["data"]["study.yaml"])
    read = read_study(str(tmp_path / "study.yaml"), WorkspaceSettings())
    config = ServeDeploySchema(**yaml.safe_load(manifest("service")["spec"]["serveConfigV2"]))
    assert AppSettings(**config.applications[0].args).model == f"models:/{read.tune.model}@champion"
    (workers,) = manifest("cluster")["spec"]["workerGroupSpecs"]
    assert read.embed.actors == workers["maxReplicas"]


def test_the_files_agree_on_versions_and_hold_no_secret():
    text = "\n".join(file.read_text() for file in INFRA.rglob("*") if file.is_file())
    assert set(re.findall(r"eigenslide:(\d[\d.]*)-", text)) == {version("eigenslide")}
    (ray,) = set(re.findall(r'rayVersion: "(\d+\.\d+)', text))
    assert version("ray").startswith(f"{ray}.")
    values = re.findall(r"(?:PASSWORD|SECRET|TOKEN|KEY)\w*(?:: |=)(.)", text)
    assert set(values) == {"$"}


def test_no_image_runs_as_root():
    _, _, *images = re.split(r"^FROM ", (INFRA / "Dockerfile").read_text(), flags=re.M)
    assert [re.findall(r"^USER (.*)", image, re.M)[-1] for image in images] == ["1000", "1000"]
