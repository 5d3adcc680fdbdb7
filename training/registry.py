"""Registering a model with MLflow, and finding it again."""

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.workspace import Workspace
from eigenslide.training.mlflow_client import DATABASE, mlflow_client, shared_uri
from eigenslide.training.model import SPEC_FILE, TrainedModel

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion, RegisteredModel

CHAMPION, CHALLENGER = "champion", "challenger"

_NAME = r"\w[\w.+ -]{0,127}"
_URI = re.compile(rf"models:/(?P<name>{_NAME})(@(?P<alias>[\w-]+)|/(?P<version>\d{{1,9}}|latest))")
_OUR_FILES = "artifacts"


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name) or name != name.strip():
        raise InputError(
            f"{name!r} can't name a model; use up to 128 letters, digits, '-', '_' and '.'"
        )


def register(client: "MlflowClient", model: TrainedModel, run_id: str) -> tuple[int, str]:
    """Add a version, and give its number and alias. It is champion only if there is none yet."""
    from mlflow import MlflowException

    from eigenslide.training.pyfunc import save_pyfunc

    with tempfile.TemporaryDirectory() as scratch:
        save_pyfunc(model, Path(scratch, "model"))
        client.log_artifacts(run_id, f"{scratch}/model", "model")
    try:
        client.create_registered_model(model.name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/model"
    tags = model.spec.lineage.model_dump(include={"features", "store_tag"})
    version = client.create_model_version(model.name, source, run_id, tags=tags).version
    alias = CHALLENGER if CHAMPION in client.get_registered_model(model.name).aliases else CHAMPION
    client.set_registered_model_alias(model.name, alias, version)
    return int(version), alias


def load_model(location: str, workspace: Workspace) -> TrainedModel:
    """The model at `models:/NAME@ALIAS`, at `models:/NAME/VERSION`, or in a folder."""
    if not location.startswith("models:"):
        return _load_folder(Path(location).expanduser())
    parts = _URI.fullmatch(location)
    if parts is None:
        raise InputError(
            f"{location!r} names no version; write models:/NAME@champion or models:/NAME/1"
        )
    if not shared_uri() and not (workspace.root / DATABASE).exists():
        raise InputError(f"there are no models in {workspace.root}; run tune, or check --workspace")
    with mlflow_client(workspace) as client, tempfile.TemporaryDirectory() as scratch:
        from mlflow.artifacts import download_artifacts

        found = _version(
            client, _registered(client, parts["name"]), parts["alias"], parts["version"]
        )
        source = client.get_model_version_download_uri(found.name, found.version)
        folder = download_artifacts(source, dst_path=scratch, tracking_uri=client.tracking_uri)
        model = _load_folder(Path(folder))
    model.name, model.version = found.name, int(found.version)
    return model


def _registered(client: "MlflowClient", name: str) -> "RegisteredModel":
    from mlflow import MlflowException

    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    names = some_of(model.name for model in client.search_registered_models())
    raise InputError(f"there is no model {name!r}; the registry has {names or 'none'}")


def _version(
    client: "MlflowClient", model: "RegisteredModel", alias: str | None, number: str | None
) -> "ModelVersion":
    if alias:
        if alias not in model.aliases:
            has = some_of(model.aliases) or "none"
            raise InputError(f"model {model.name!r} has no alias {alias!r}; it has {has}")
        return client.get_model_version_by_alias(model.name, alias)
    versions = {int(v.version): v for v in client.search_model_versions(f"name = '{model.name}'")}
    wanted = max(versions, default=0) if number == "latest" else int(str(number))
    if wanted not in versions:
        has = some_of(versions) or "none"
        raise InputError(f"model {model.name!r} has no version {number}; it has {has}")
    return versions[wanted]


def _load_folder(folder: Path) -> TrainedModel:
    for candidate in (folder / _OUR_FILES, folder):
        if (candidate / SPEC_FILE).is_file():
            return TrainedModel.load(candidate)
    raise InputError(
        f"{str(folder)!r} holds no eigenslide model; give its folder, or models:/NAME@champion"
    )
