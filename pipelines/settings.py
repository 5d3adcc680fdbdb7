"""The settings of the verbs that read slides."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from eigenslide.core.settings import Location, Mpp, OneOrMore, WorkspaceSettings, settings
from eigenslide.store.recipe import Stain


@settings
class SourceSettings(WorkspaceSettings):
    """How to find slides and their patients."""

    _: KW_ONLY
    slide_mpp: Mpp | None = None
    """Pixel size in µm of slides whose own is missing or absurd. For one slide, an override."""
    slide_table: Location | None = None
    """Table of slides with their patients, as STAMP and CLAM use, and optionally their mpp."""
    patient_pattern: str | None = None
    """Regular expression that finds the patient's id in a file's name."""
    patient_folders: bool = False
    """Each subfolder of the source holds one patient, and is named for them."""
    regions: Location | None = None
    """Folder of QuPath GeoJSON files, one per slide. Only tiles inside their regions are kept."""
    readmit: bool = False
    """Take the slides and patients that `store delete --purge` erased, which are left out."""


@settings
class EncoderSettings(WorkspaceSettings):
    """How to run an encoder, on Ray or in a server."""

    _: KW_ONLY
    weights: Location | None = None
    """Path or s3:// URI of the encoder's weights, in place of the hub's or if they have moved."""
    precision: Literal["auto", "fp32"] = "auto"
    """With auto, half precision is used where the hardware has it and it gives the same vectors."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """With auto, GPUs are used if there are any."""


@settings
class SlideSettings(EncoderSettings, SourceSettings):
    """How to find slides and where to encode them. None of this is part of a recipe."""

    _: KW_ONLY
    gpus_per_actor: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of a GPU for each encoder actor."""
    actors: PositiveInt | None = None
    """Most encoder actors. By default as many as fit; more makes an autoscaling cluster grow."""


@settings
class RecipeSettings(SlideSettings):
    """How pixels become vectors."""

    _: KW_ONLY
    features: Annotated[tuple[str, ...], OneOrMore] = ()
    """Name of the feature set. With several encoders, one name for each, or a prefix for all."""
    encoder: Annotated[tuple[Location, ...], OneOrMore] = ()
    """A name from `eigenslide encoders`, a timm model or a local file. Repeat to share one pass."""
    pooling: str | None = None
    """How the encoder's output becomes a vector, if not in its usual way."""
    tile_px: Annotated[int, Field(ge=16, le=4096)] = 224
    """A tile's side in pixels at `mpp`. Tiles are resized once to the encoder's input."""
    mpp: Mpp = 0.5
    """Micrometres per pixel at which tiles are cut."""
    stain: Stain = "none"
    """Stain normalisation, estimated for each slide."""
    keep_background: bool = False
    """Keep every tile, without looking for tissue."""


@settings
class EmbedSettings(RecipeSettings):
    """Turn slides or tiles into stored vectors."""

    source: Location
    """A slide, a folder of slides or of tiles, a manifest table or an s3:// prefix."""


@settings
class CatalogueSettings(WorkspaceSettings):
    """List the encoders that are known by name."""
