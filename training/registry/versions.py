"""The verbs `models list` and `models export`."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

from eigenslide.core.errors import InputError
from eigenslide.core.locations import is_remote
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.pipelines.encoders.resolve import PIXELS
from eigenslide.pipelines.encoders.weights import copy_weights
from eigenslide.store.feature_store import FeatureStore
from eigenslide.training.evaluation.scores import Estimate
from eigenslide.training.model.predictor import encoder_of
from eigenslide.training.model.trained import Lineage
from eigenslide.training.registry.models import (
    ENCODER_FOLDER,
    all_versions,
    download,
    estimates_in,
    existing_registry,
    find_model,
    find_version,
    load_folder,
    write_origin,
)
from eigenslide.training.registry.settings import ExportSettings, ListSettings
from eigenslide.training.tasks.registry import task_class

_LINEAGE = ("recipe", *Lineage.model_fields)


class Version(Frozen):
    model: str
    version: int
    aliases: list[str]
    created: datetime
    task: str
    winner: str
    cv: dict[str, Estimate]
    test: dict[str, Estimate]
    lineage: dict[str, str]
    run_id: str


class Versions(Frozen):
    versions: list[Version]


@verb(ListSettings)
def models_list(settings: ListSettings) -> Versions:
    """Every version that eigenslide registered, with its metrics and lineage."""
    with existing_registry(Workspace.of(settings)) as client:
        name = find_model(client, settings.model).name if settings.model else None
        found = all_versions(client, f"name = '{name}'" if name else None)
        ours = [version for version in found if "store_tag" in version.tags]
        aliases = {name: find_model(client, name).aliases for name in {v.name for v in ours}}
        versions = []
        for each in sorted(ours, key=lambda each: (each.name, int(each.version))):
            metrics = client.get_run(str(each.run_id)).data.metrics
            own = [a for a, held in aliases[each.name].items() if int(held) == int(each.version)]
            task = task_class(each.tags.get("task"))
            versions.append(
                Version(
                    model=each.name,
                    version=int(each.version),
                    aliases=sorted(own),
                    created=datetime.fromtimestamp(each.creation_timestamp // 1000, UTC),
                    task=task.name,
                    winner=each.tags["winner"],
                    cv=estimates_in(metrics, "cv", task),
                    test=estimates_in(metrics, "test", task),
                    lineage={key: each.tags[key] for key in _LINEAGE if key in each.tags},
                    run_id=str(each.run_id),
                )
            )
    return Versions(versions=versions)


class Exported(Frozen):
    model: str
    version: int
    folder: str
    with_encoder: bool
    size_bytes: int


@verb(ExportSettings)
def models_export(settings: ExportSettings) -> Exported:
    """The folder appears whole or not at all."""
    if is_remote(settings.out):
        raise InputError(f"a model is exported to a local folder, not to {settings.out!r}")
    out = Path(settings.out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{settings.out!r} is in use; name a folder that is new or empty")
    with existing_registry(Workspace.of(settings)) as client:
        found = find_version(client, settings.model)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
            folder = download(client, found, Path(scratch, "model"))
            model = load_folder(folder)
            write_origin(folder, found)
            if settings.with_encoder:
                spec = encoder_of(model, FeatureStore.of(settings).uri, weights=settings.weights)
                if spec.encoding.library != PIXELS:
                    copy_weights(spec.encoding, folder / ENCODER_FOLDER)
            folder.replace(out)
    return Exported(
        model=found.name,
        version=int(found.version),
        folder=settings.out,
        with_encoder=settings.with_encoder,
        size_bytes=sum(file.stat().st_size for file in out.rglob("*") if file.is_file()),
    )
