"""Registering a model with MLflow, and finding it again."""

import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import loose_id, patient_id_of
from eigenslide.core.settings import Workspace
from eigenslide.store.recipe import Recipe
from eigenslide.training.evaluation.scores import METRICS, TITLES, Scores, beats_chance, shown
from eigenslide.training.model.trained import SPEC_FILE, TrainedModel, fingerprint
from eigenslide.training.registry.client import DATABASE, mlflow_client, shared_uri
from eigenslide.training.tuning.results import Findings

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion, RegisteredModel

CARD_FILE = "MODEL_CARD.md"

CHAMPION, CHALLENGER = "champion", "challenger"
ENCODER_FOLDER = "encoder"

_NAME = r"\w[\w.+ -]{0,127}"
_URI = re.compile(rf"models:/(?P<name>{_NAME})(@(?P<alias>[\w-]+)|/(?P<version>\d{{1,9}}|latest))")
_OUR_FILES, _ORIGIN_FILE = "artifacts", "VERSION"
_LONGEST_DESCRIPTION = 5000


def model_card(model: TrainedModel, findings: Findings) -> str:
    spec, lineage = model.spec, model.spec.lineage
    groups = {"Expected on new patients": findings.cv, "Test split": findings.test}
    scores = {title: each for title, each in groups.items() if each}
    what = {
        "Predicts": f"{spec.target}: {' or '.join(spec.classes)}",
        "Positive class": spec.classes[1] if len(spec.classes) == 2 else None,
        "Trained on": ", ".join(f"{n:,} {name}" for name, n in findings.classes.items()),
        "Input": input_of(model.recipe),
        "Aggregator": f"{findings.winner.label}, the mean of {spec.members} fold models",
        "Prior": findings.winner.prior,
        "Threshold": None if model.threshold is None else f"{model.threshold:.3f}",
        "Fewest tiles for a score": spec.least_tiles,
    }
    origin = {
        "Feature set": f"{lineage.features} at tag {lineage.store_tag}",
        "Recipe": model.recipe.fingerprint(),
        "Labels, SHA-256": lineage.labels_sha256,
        "Folds, SHA-256": lineage.folds_sha256,
        "Code": f"eigenslide {lineage.code_version}",
    }
    sections = [
        f"# {_text(spec.name)}",
        "For research use only. The figures hold for patients, scanners and stains like those in "
        "training; evaluate the model on your own cohort before you rely on it.",
        _facts(what),
        "## Performance",
        "Intervals are 95%, from a bootstrap over patients.",
        _performance(scores),
        "## Lineage",
        _facts(origin),
    ]
    return "\n\n".join(sections) + "\n"


def input_of(recipe: Recipe) -> str:
    if recipe.tiling is None or recipe.encoding is None:
        return f"imported {recipe.holds}, {recipe.width:,} for each tile"
    tiling, encoder = recipe.tiling, PurePath(recipe.encoding.name).name
    stain = "" if tiling.stain == "none" else f", {tiling.stain.capitalize()}-normalised"
    return f"tiles of {tiling.tile_px} px at {tiling.mpp:g} µm/px{stain}, encoded by {encoder}"


def _performance(scores: Mapping[str, Scores]) -> str:
    columns = scores.values()
    rows: list[Sequence[object]] = [
        ["Method", *(each.method for each in columns)],
        ["Patients", *(each.patients for each in columns)],
        ["Bag sizes matched", *("yes" if each.bag_sizes_matched else "no" for each in columns)],
        *([title, *(each.shown(name) for each in columns)] for name, title in TITLES.items()),
    ]
    if all(each.without_prior for each in columns):
        alone = (each.without_prior.shown("auroc") for each in columns if each.without_prior)
        rows.append(["AUROC without the prior", *alone])
    for name in ("bag_size", "hospital", "prior"):
        values = [getattr(each.shortcuts, name) for each in columns]
        if any(value is not None for value in values):
            rows.append([f"AUROC of {name.replace('_', ' ')} alone", *map(shown, values)])
    lines = [_row(["", *scores]), "|---" * (1 + len(scores)) + "|", *map(_row, rows)]
    return "\n".join(lines)


def _facts(facts: Mapping[str, object]) -> str:
    return "\n".join(f"- {name}: {_text(v)}" for name, v in facts.items() if v is not None)


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(value: object) -> str:
    """Users' text, which Markdown must show and not obey."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(str(value).split()))


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name) or name != name.strip():
        raise InputError(
            f"{name!r} can't name a model; use up to 128 letters, digits, '-', '_' and '.'"
        )


def register(
    client: "MlflowClient", model: TrainedModel, findings: Findings, run_id: str
) -> tuple[int, str]:
    """Add a version, and give its number and alias.

    It is champion only if there is none yet, and it beats chance.
    """
    from mlflow import MlflowException

    from eigenslide.training.pyfunc import save_pyfunc

    card = model_card(model, findings)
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
        tags=_tags(model, findings),
        description=card[:_LONGEST_DESCRIPTION],
    ).version
    vacant = CHAMPION not in client.get_registered_model(model.name).aliases
    alias = CHAMPION if vacant and findings.cv.beats_chance else CHALLENGER
    client.set_registered_model_alias(model.name, alias, version)
    return int(version), alias


def why_unfit(client: "MlflowClient", version: "ModelVersion") -> str | None:
    """Why a version is no champion by itself, with the ways to use it anyway."""
    metrics = client.get_run(version.run_id).data.metrics if version.run_id else {}
    if "cv_accuracy" not in metrics:
        return None
    ends = [metrics[key] for key in ("cv_auroc_low", "cv_auroc_high") if key in metrics]
    interval = (ends[0], ends[1]) if ends else None
    if beats_chance(interval):
        return None
    uri = f"models:/{version.name}/{version.version}"
    return (
        f"version {version.version} has an AUROC of {shown(metrics.get('cv_auroc'), interval)}, "
        f"which is not shown to beat chance. Name it as {uri} to use it anyway, or run "
        f"`models promote --force {uri}`"
    )


def _tags(model: TrainedModel, findings: Findings) -> dict[str, str]:
    tags = model.spec.lineage.model_dump(exclude={"patients", "slides"})
    tags |= {"recipe": model.recipe.fingerprint(), "winner": findings.winner.label}
    for prefix, metrics in {"cv": findings.cv, "test": findings.test}.items():
        if metrics:
            tags[f"{prefix}_patients"] = str(metrics.patients)
            tags |= {f"{prefix}_{name}": metrics.shown(name) for name in METRICS}
    return tags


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
    return bool(shared_uri()) or (workspace.root / DATABASE).exists()


def existing_registry(workspace: Workspace) -> AbstractContextManager["MlflowClient"]:
    """A client, without creating a database where a mistyped workspace has none."""
    if not has_registry(workspace):
        raise InputError(f"there are no models in {workspace.root}; run tune, or check --workspace")
    return mlflow_client(workspace)


def find_version(client: "MlflowClient", uri: str) -> "ModelVersion":
    parts = _URI.fullmatch(uri)
    if parts is None:
        raise InputError(f"{uri!r} names no version; write models:/NAME@champion or models:/NAME/1")
    return _version(client, find_model(client, parts["name"]), parts["alias"], parts["version"])


def all_versions(client: "MlflowClient", where: str | None = None) -> list["ModelVersion"]:
    versions: list[ModelVersion] = []
    token = None
    while True:
        versions += (page := client.search_model_versions(where, page_token=token))
        if not (token := page.token):
            return versions


def download(client: "MlflowClient", version: "ModelVersion", parent: Path) -> Path:
    """Copy a version's folder into `parent`, and say where it lies."""
    from mlflow.artifacts import download_artifacts

    parent.mkdir(exist_ok=True)
    source = client.get_model_version_download_uri(version.name, version.version)
    return Path(download_artifacts(source, dst_path=str(parent), tracking_uri=client.tracking_uri))


def find_model(client: "MlflowClient", name: str) -> "RegisteredModel":
    from mlflow import MlflowException

    check_name(name)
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


def write_origin(folder: Path, version: "ModelVersion") -> None:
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
