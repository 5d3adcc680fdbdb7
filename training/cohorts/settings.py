"""How a clinical table is to be read."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal

from pydantic import Field

from eigenslide.core.settings import Location, OneOrMore, WorkspaceSettings, settings

Tables = Annotated[tuple[Location, ...], OneOrMore]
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
class TableSettings(PatientSettings):
    """How to find the patients in clinical tables."""

    _: KW_ONLY
    id_column: str | None = None
    """Column that holds the patient id, if it isn't evident."""
    sheet: str | None = None
    """Sheet of the workbook, if more than one has the target."""
    where: Annotated[str, Field(max_length=100_000)] | None = None
    """Keep the rows that match, as in: project = 'KIRC' and age > 50."""
    hospital_column: str | None = None
    """Column that names the hospital, if neither its name nor TCGA barcodes make it evident."""
    split_column: str | None = None
    """Column that puts each patient in train, val or test."""


@settings
class TargetSettings:
    """How to read one target."""

    _: KW_ONLY
    target: str
    """Column that holds the label: a class, a measurement, or the time to an event."""
    task: str | None = None
    """classification, regression or survival. By default, what the table suggests."""
    event_column: str | None = None
    """Column that says whether the time in --target ended in the event. It implies survival."""
    positive: Annotated[tuple[str, ...], OneOrMore] = ()
    """Value of the target that counts as positive, or that marks an event. May be repeated."""
    negative: Annotated[tuple[str, ...], OneOrMore] = ()
    """Value that counts as negative. With both named, patients with other values are left out."""
    relabel: Annotated[tuple[str, ...], OneOrMore] = ()
    """VALUE=CLASS reads a value as that class; VALUE= leaves its patients out. May be repeated."""


@settings
class LabelSettings(TableSettings, TargetSettings):
    """What every verb that reads labels takes."""

    _: KW_ONLY
    covariate: Annotated[tuple[str, ...], OneOrMore] = ()
    """Column, such as age or stage, that the model uses beside the image. May be repeated."""
    side_column: str | None = None
    """Column with the colorectal tumour's side, anatomic site or ICD code, for the side prior."""
    prior_column: str | None = None
    """Any other column to build the prior from, of categories or of numbers."""
    fold_column: str | None = None
    """Column with your own cross-validation folds."""


@settings
class CohortSettings(LabelSettings):
    """Show how a clinical table is read."""

    table: Tables
    """The clinical table: CSV, TSV, Excel or Parquet. Several are joined by patient."""
    _: KW_ONLY
    features: str | None = None
    """Feature set to match the patients with."""
