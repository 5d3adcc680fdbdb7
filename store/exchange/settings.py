"""The settings of `import` and `export`."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal

from eigenslide.core.settings import Location, Mpp, OneOrMore, WorkspaceSettings, settings

LayoutName = Literal["clam", "trident", "stamp"]


@settings
class ImportSettings(WorkspaceSettings):
    """Store features or tile scores that were made elsewhere."""

    source: Location
    """A table with a row for each tile, or a file or folder of CLAM, TRIDENT or STAMP."""
    _: KW_ONLY
    features: str
    """Name of the feature set."""
    encoder: str | None = None
    """Name of the encoder, where the source doesn't say. Sets with different names never mix."""
    columns: Annotated[tuple[str, ...], OneOrMore] = ()
    """The table's columns that are features, as names or patterns such as 'f*'."""
    ignore: Annotated[tuple[str, ...], OneOrMore] = ()
    """The table's columns to leave out, as names or patterns."""
    sheet: str | None = None
    """The workbook's sheet, if several fit."""
    slide_table: Location | None = None
    """Table of slides with their patients, as STAMP and CLAM use, and optionally their mpp."""
    patient_pattern: str | None = None
    """Regular expression that finds the patient's id in a slide's name."""
    slide_mpp: Mpp | None = None
    """Pixel size of the slides in µm, which turns STAMP's micrometres into pixels."""
    readmit: bool = False
    """Take the slides and patients that `store delete --purge` erased, which are left out."""


@settings
class ExportSettings(WorkspaceSettings):
    """Write a feature set as the files of CLAM, TRIDENT or STAMP."""

    out: Location
    """Folder or s3:// prefix to write to."""
    _: KW_ONLY
    features: str
    """Name of the feature set."""
    layout: LayoutName
    """The tool that is to read the files."""
    tag: str | None = None
    """Write the set as it was at this tag."""
    slide_mpp: Mpp | None = None
    """Pixel size in µm of the slides for which the store has none."""
    overwrite: bool = False
    """Replace files of the same names."""
