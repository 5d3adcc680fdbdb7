"""The settings of `reproduce`."""

from dataclasses import KW_ONLY, field
from typing import Annotated, Any, Literal

from pydantic import Field

from eigenslide.core.settings import Location, OneOrMore, WorkspaceSettings, settings
from eigenslide.training.finetuning.settings import BackboneTrainingSettings


@settings
class CimilCrcSettings(BackboneTrainingSettings):
    """CIMIL-CRC's five models (Hezi et al.), from tiles. From tile scores, the first three."""

    data: Location
    """Folder of the published tiles, or of tables of tile scores."""
    _: KW_ONLY
    labels: Location | None = None
    """The table of patient_id, msi, side and split, if it isn't the folder's patients.csv."""
    encoder: Location | None = None
    """A timm backbone in place of EfficientNet-B7."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Cross-validation folds."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seed of the folds, the tiles' order and the initial weights."""


@settings
class MagSettings(BackboneTrainingSettings):
    """Counting, averaging and MAg (Pang et al.), from tiles or from five networks' tile scores."""

    data: Location
    """Folder of the published tiles, or with a table of tile scores for each network."""
    _: KW_ONLY
    encoder: Location | None = None
    """From tiles, one timm backbone to fine-tune in place of the paper's five."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """From tiles, the folds that give each training patient out-of-fold scores."""
    labels: Location | None = None
    """The table of patient_id, msi and split, if it isn't the folder's patients.csv."""
    published: Location | None = None
    """Table of the published figures and SVM settings, if not the folder's expected.csv."""


@settings
class Idh1Settings(WorkspaceSettings):
    """The IDH1 network (Cui et al.) at each patch size, over ten patient folds."""

    data: Location
    """Regions, as for `embed`, or a Parquet table of images with bag, positive and png columns."""
    _: KW_ONLY
    labels: Location | None = None
    """The clinical table. A table of images needs none."""
    target: str = "idh1"
    """Column that holds the label."""
    positive: Annotated[tuple[str, ...], OneOrMore] = ()
    """Value of the target that counts as positive. May be repeated."""
    negative: Annotated[tuple[str, ...], OneOrMore] = ()
    """Value that counts as negative. With both named, patients with other values are left out."""
    id_column: str | None = None
    """Column that holds the patient id, if it isn't evident."""
    patient_pattern: str | None = None
    """Regular expression that finds the patient's id in a file's name."""
    patient_folders: bool = False
    """Each subfolder of the data holds one patient, and is named for them."""
    tile_px: int | None = None
    """A region's side in pixels, if not the paper's 1024."""
    folds: Annotated[int, Field(ge=2, le=100)] = 10
    """Cross-validation folds."""
    set: dict[str, Any] = field(default_factory=dict)
    """Fix a setting of the network (patch_px=256) or search it (epochs=20,40). May be repeated."""
    bag_size: Literal["auto", "match", "keep"] = "auto"
    """Match the classes' tile counts where they predict the label (auto), always, or never."""
    model: str = "idh1"
    """Name to register the best network under."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seed of the folds, sub-bags, initial weights and bootstrap samples."""
