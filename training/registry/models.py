"""Registering a model with MLflow, and finding it again."""

import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import fingerprint, loose_id, patient_id_of
from eigenslide.core.locations import exists
from eigenslide.core.settings import Workspace
from eigenslide.core.tables import Table, read_table
from eigenslide.training.evaluation.scores import Estimate, beats_chance, shown
from eigenslide.training.model.trained import MODEL_NAME, SPEC_FILE, TrainedModel, check_model_name
from eigenslide.training.registry.client import DATABASE, mlflow_client, shared_uri
from eigenslide.training.registry.model_card import CARD_FILE, model_card
from eigenslide.training.tasks.base import Task
from eigenslide.training.tasks.registry import task_class
from eigenslide.training.tuning.results import SearchSummary

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion, RegisteredModel


CHAMPION, CHALLENGER = "champion", "challenger"
ENCODER_FOLDER = "encoder"

_URI = re.compile(
    rf"models:/(?P<name>{MODEL_NAME})(@(?P<alias>[\w-]+)|/(?P<version>\d{{1,9}}|latest))"
)
_OUR_FILES, _ORIGIN_FILE = "artifacts", "VERSION"
_LONGEST_DESCRIPTION = 5000


def register(
    client: MlflowClient, model: TrainedModel, summary: SearchSummary, run_id: str
) -> tuple[int, str]:
    """Add a version, and give its number and alias.

    It is champion only if there is none yet, and it beats chance.
    """
    from mlflow import MlflowException

    from eigenslide.training.pyfunc import save_pyfunc

    card = model_card(model, summary)
    with tempfile.TemporaryDirectory() as scratch:
        save_pyfunc(model, Path(scratch, "model"))
        Path(scratch, "model", CARD_FILE).write_text(card, "utf-8")
        client.log_artifacts(run_id, f"{scratch}/model", "model")
    try:
        client.create_registered_model(model.name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    version = client.create_model_version(
        model.name,
        f"{client.get_run(run_id).info.artifact_uri}/model",
        run_id,
        tags=_tags(model, summary),
        description=card[:_LONGEST_DESCRIPTION],
    ).version
    vacant = CHAMPION not in client.get_registered_model(model.name).aliases
    alias = CHAMPION if vacant and summary.cv.beats_chance else CHALLENGER
    client.set_registered_model_alias(model.name, alias, version)
    return int(version), alias


def estimates_in(metrics: dict[str, float], prefix: str, task: type[Task]) -> dict[str, Estimate]:
    """From a run's metrics."""
    estimates = {}
    for name in task.metrics:
        if (key := f"{prefix}_{name}") in metrics:
            low, high = metrics.get(f"{key}_low"), metrics.get(f"{key}_high")
            interval = None if low is None or high is None else (low, high)
            estimates[name] = Estimate(value=metrics[key], interval=interval)
    return estimates


def why_unfit(client: MlflowClient, version: ModelVersion) -> str | None:
    """Why a version is no champion by itself, with the ways to use it anyway."""
    metrics = client.get_run(version.run_id).data.metrics if version.run_id else {}
    if "store_tag" not in version.tags or not metrics:
        return None
    task = task_class(version.tags.get("task"))
    estimate = estimates_in(metrics, "cv", task).get(task.main_metric())
    if estimate and beats_chance(task, estimate.interval):
        return None
    uri = f"models:/{version.name}/{version.version}"
    score = shown(estimate.value, estimate.interval) if estimate else shown(None)
    return (
        f"the {task.main_title()} of version {version.version} is {score}, "
        f"which is not shown to beat chance. Name it as {uri} to use it anyway, or run "
        f"`models promote --force {uri}`"
    )


def _tags(model: TrainedModel, summary: SearchSummary) -> dict[str, str]:
    tags = model.spec.lineage.model_dump(exclude={"patients", "slides"})
    tags |= {
        "task": model.task.name,
        "recipe": model.recipe.fingerprint(),
        "winner": summary.winner.label,
    }
    for prefix, metrics in {"cv": summary.cv, "test": summary.test}.items():
        if metrics:
            tags[f"{prefix}_patients"] = str(metrics.patients)
            tags |= {f"{prefix}_{name}": metrics.shown(name) for name in model.task.metrics}
    return tags


@dataclass(frozen=True)
class RecordedPredictions:
    """The files of predictions that a version's run holds."""

    held_out: Table | None
    out_of_fold: Table | None = None
    folds: Mapping[str, str] = field(default_factory=dict)
    task: Task | None = None


def recorded_predictions(uri: str, workspace: Workspace) -> RecordedPredictions:
    model = load_model(uri, workspace)
    with mlflow_client(workspace) as client, tempfile.TemporaryDirectory() as scratch:
        run_id = str(model.run_id)
        files = {
            Path(file.path).stem: read_table(client.download_artifacts(run_id, file.path, scratch))
            for file in client.list_artifacts(run_id)
            if file.path in ("test.csv", "test_sub_bags.csv", "out_of_fold.csv", "folds.csv")
        }
    folds = files["folds"]
    return RecordedPredictions(
        held_out=files.get("test_sub_bags", files.get("test")),
        out_of_fold=files["out_of_fold"],
        folds=dict(zip(folds.cells("patient_id"), folds.cells("fold"), strict=True)),
        task=model.task,
    )


def load_model(location: str, workspace: Workspace) -> TrainedModel:
    """The model at `models:/NAME@ALIAS`, at `models:/NAME/VERSION`, or in a folder."""
    if not is_registered(location):
        return load_folder(Path(location).expanduser())
    with existing_registry(workspace) as client, tempfile.TemporaryDirectory() as scratch:
        found = find_version(client, location)
        model = load_folder(download(client, found, Path(scratch)))
    model.name, model.version, model.run_id = found.name, int(found.version), found.run_id
    return model


def is_registered(location: str) -> bool:
    return location.startswith("models:")


def has_registry(workspace: Workspace) -> bool:
    return bool(shared_uri()) or exists(workspace.root / DATABASE)


def existing_registry(workspace: Workspace) -> AbstractContextManager[MlflowClient]:
    """A client, without creating a database where a mistyped workspace has none."""
    if not has_registry(workspace):
        raise InputError(f"there are no models in {workspace.root}; run tune, or check --workspace")
    return mlflow_client(workspace)


def find_version(client: MlflowClient, uri: str) -> ModelVersion:
    parts = _URI.fullmatch(uri)
    if parts is None:
        raise InputError(f"{uri!r} names no version; write models:/NAME@champion or models:/NAME/1")
    return _version(client, find_model(client, parts["name"]), parts["alias"], parts["version"])


def all_versions(client: MlflowClient, where: str | None = None) -> list[ModelVersion]:
    versions: list[ModelVersion] = []
    token = None
    while True:
        versions += (page := client.search_model_versions(where, page_token=token))
        if not (token := page.token):
            return versions


def download(client: MlflowClient, version: ModelVersion, parent: Path) -> Path:
    """Copy a version's folder into `parent`, and say where it lies."""
    from mlflow.artifacts import download_artifacts

    parent.mkdir(exist_ok=True)
    source = client.get_model_version_download_uri(version.name, version.version)
    return Path(download_artifacts(source, dst_path=str(parent), tracking_uri=client.tracking_uri))


def find_model(client: MlflowClient, name: str) -> RegisteredModel:
    from mlflow import MlflowException

    check_model_name(name)
    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    names = some_of(model.name for model in client.search_registered_models())
    raise InputError(f"there is no model {name!r}; the registry has {names or 'none'}")


def _version(
    client: MlflowClient, model: RegisteredModel, alias: str | None, number: str | None
) -> ModelVersion:
    if alias:
        if alias == CHAMPION and alias not in model.aliases and CHALLENGER in model.aliases:
            challenger = client.get_model_version_by_alias(model.name, CHALLENGER)
            if why := why_unfit(client, challenger):
                raise InputError(f"model {model.name!r} has no champion: {why}")
        if alias not in model.aliases:
            has = some_of(model.aliases) or "none"
            raise InputError(f"model {model.name!r} has no alias {alias!r}; it has {has}")
        return client.get_model_version_by_alias(model.name, alias)
    versions = {int(v.version): v for v in all_versions(client, f"name = '{model.name}'")}
    wanted = max(versions, default=0) if number == "latest" else int(str(number))
    if wanted not in versions:
        has = some_of(versions) or "none"
        raise InputError(f"model {model.name!r} has no version {number}; it has {has}")
    return versions[wanted]


def write_origin(folder: Path, version: ModelVersion) -> None:
    """Lets a copy of a version's folder say which version it is."""
    (folder / _ORIGIN_FILE).write_text(f"{version.version}\n", "utf-8")


def _origin(file: Path) -> int | None:
    number = file.read_bytes().strip()
    return int(number) if number.isdigit() else None


def load_folder(folder: Path) -> TrainedModel:
    for candidate in (folder / _OUR_FILES, folder):
        if (candidate / SPEC_FILE).is_file():
            model = TrainedModel.load(candidate)
            if (folder / _ORIGIN_FILE).is_file():
                model.version = _origin(folder / _ORIGIN_FILE)
            if (folder / ENCODER_FOLDER).is_dir():
                model.encoder_weights = str((folder / ENCODER_FOLDER).absolute())
            return model
    raise InputError(
        f"{str(folder)!r} holds no eigenslide model; give its folder, or models:/NAME@champion"
    )


def models_of(workspace: Workspace, features: str) -> dict[str, str]:
    """The URI of each version that learned from a feature set, with the tag that it pins."""
    if not has_registry(workspace):
        return {}
    with mlflow_client(workspace) as client:
        versions = all_versions(client, f"tags.features = '{features}'")
    return {f"models:/{v.name}/{v.version}": v.tags["store_tag"] for v in versions}


def models_trained_on(
    workspace: Workspace, features: str, *, patients: Iterable[str], contents: Iterable[str]
) -> list[str]:
    """The versions that learned from any of these patients, or from slides with this content."""
    ids = {fingerprint(loose_id(patient_id_of(patient))) for patient in patients}
    slides = set(map(fingerprint, contents))
    lineages = {
        uri: load_model(uri, workspace).spec.lineage for uri in models_of(workspace, features)
    }
    return [uri for uri, of in lineages.items() if ids & {*of.patients} or slides & {*of.slides}]
