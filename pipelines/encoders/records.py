"""The catalogue of encoders whose weights alone don't say how to run them, and its verb."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from eigenslide.core.settings import Frozen, verb
from eigenslide.pipelines.settings import CatalogueSettings

RECOMMENDED = ("midnight", "h-optimus-0", "virchow2", "kaiko-vit-s16", "resnet50-trunc")

_CATALOGUE_FILE = Path(__file__).with_name("catalogue.toml")


class Blueprint(Frozen):
    """How to build a network and feed it: an `Encoding` without its weights."""

    library: Literal["timm", "transformers"] = "timm"
    architecture: str
    options: dict[str, Any] = {}
    stage: int | None = None
    input_px: int = Field(default=224, ge=16, le=2048)
    crop_px: int | None = None
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    pooling: str = "model"


class EncoderRecord(Blueprint):
    """One entry of the catalogue."""

    name: str
    hub_id: str
    width: int
    licence: str
    access: Literal["open", "gated"]


@cache
def catalogue() -> tuple[EncoderRecord, ...]:
    """Every record, in the file's order."""
    tables = tomllib.loads(_CATALOGUE_FILE.read_text(encoding="utf-8"))
    return tuple(EncoderRecord(name=name, **table) for name, table in tables.items())


def find_record(name: str) -> EncoderRecord | None:
    """The record with this name or hub id.

    A network that is cut short doesn't answer to its hub id, which means the whole network.
    """
    wanted = name.removeprefix("hf-hub:").partition("@")[0].lower()
    for record in catalogue():
        if wanted == record.name or (wanted == record.hub_id.lower() and record.stage is None):
            return record
    return None


class Catalogue(Frozen):
    encoders: list[EncoderRecord]


@verb(CatalogueSettings)
def encoders(settings: CatalogueSettings) -> Catalogue:
    """The encoders that are known by name, with their widths, licences and access."""
    return Catalogue(encoders=list(catalogue()))
