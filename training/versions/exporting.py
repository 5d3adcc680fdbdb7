"""The verb `models export`."""

import tempfile
from pathlib import Path

from eigenslide.pipelines.encoders.pixels import PIXELS
from eigenslide.pipelines.encoders.weights import copy_weights
from eigenslide.store.errors import InputError
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.locations import is_remote
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import verb
from eigenslide.store.workspace import Workspace
from eigenslide.training.model_encoder import encoder_of
from eigenslide.training.registry import (
    ENCODER_FOLDER,
    download,
    existing_registry,
    find_version,
    load_folder,
    write_origin,
)
from eigenslide.training.versions.settings import ExportSettings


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
