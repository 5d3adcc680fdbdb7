"""How a clinical table is to be read."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal

from eigenslide.core.settings import Location, OneOrMore, WorkspaceSettings, settings

SlideType = Literal["diagnostic", "frozen", "normal", "all"]


@settings
class PatientSettings(WorkspaceSettings):
    """Which slides make a patient."""

    _: KW_ONLY
    slide_table: Location | None = None
    """Table that says which slides belong to which patient, such as STAMP's."""
    slide_type: SlideType | None = None
    """The TCGA slides to use. By default a model's own kind, else diagnostic ones if any exist."""
    slides_are_patients: bool = False
    """Take each slide that has no patient as a patient of its own, whatever suggests otherwise."""


@settings
class LabelSettings(PatientSettings):
    """What every verb that reads labels takes."""

    _: KW_ONLY
    target: str
    """Column that holds the label."""
    task: str | None = None
    """What kind of label it is. By default classification."""
    positive: Annotated[tuple[str, ...], OneOrMore] = ()
    """Value of the target that counts as positive. May be repeated."""
    negative: Annotated[tuple[str, ...], OneOrMore] = ()
    """Value that counts as negative. With both named, patients with other values are left out."""
    relabel: Annotated[tuple[str, ...], OneOrMore] = ()
    """VALUE=CLASS reads a value as that class; VALUE= leaves its patients out. May be repeated."""
    id_column: str | None = None
    """Column that holds the patient id, if it isn't evident."""
    sheet: str | None = None
    """Sheet of the workbook, if more than one has the target."""
    side_column: str | None = None
    """Column with the colorectal tumour's side, anatomic site or ICD code, for the side prior."""
    prior_column: str | None = None
    """Any other column to build the prior from, of categories or of numbers."""
    hospital_column: str | None = None
    """Column that names the hospital, if neither its name nor TCGA barcodes make it evident."""
    split_column: str | None = None
    """Column that puts each patient in train, val or test."""
    fold_column: str | None = None
    """Column with your own cross-validation folds."""


@settings
class CohortSettings(LabelSettings):
    """Show how a clinical table is read."""

    table: Location
    """The clinical table: CSV, TSV, Excel or Parquet."""
    _: KW_ONLY
    features: str | None = None
    """Feature set to match the patients with."""
