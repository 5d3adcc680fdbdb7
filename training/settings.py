"""What `tune`, `evaluate` and `compare` take."""

from dataclasses import KW_ONLY, field
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from eigenslide.core.settings import Location, OneOrMore, WorkspaceSettings, settings
from eigenslide.training.cohorts.settings import LabelSettings, Tables, TableSettings

Seed = Annotated[int, Field(ge=0, lt=2**31)]
BagSize = Literal["auto", "match", "keep"]
Share = Annotated[float, Field(gt=0, le=1)]


@settings
class ScoringSettings(LabelSettings):
    """What every verb that scores labelled patients takes."""

    _: KW_ONLY
    labels: Tables
    """The clinical table: CSV, TSV, Excel or Parquet. If repeated, they are joined by patient."""
    bag_size: BagSize = "auto"
    """Match the classes' tile counts where they predict the label (auto), always, or never."""
    bootstraps: Annotated[int, Field(ge=50, le=10_000)] = 500
    """Bootstrap samples of patients behind each estimate and interval."""
    seed: Seed = 0
    """Seed of the folds, sub-bags, initial weights and bootstrap samples."""


@settings
class FoldSettings(LabelSettings):
    """How patients are divided into folds."""

    _: KW_ONLY
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Cross-validation folds, unless the table has folds or a val split."""
    hospital_folds: bool | None = None
    """Keep each hospital in one fold. By default, whenever hospitals are known."""
    seed: Seed = 0
    """Seed of the folds."""


@settings
class TuneSettings(ScoringSettings, FoldSettings):
    """Search for a model over patient folds, estimate how well it does, and register it."""

    _: KW_ONLY
    features: Annotated[tuple[str, ...], OneOrMore, Field(min_length=1)]
    """Feature set that holds the patients' tiles. If repeated, the search chooses among them."""
    model: str
    """Name to register the winner under."""
    aggregator: Annotated[tuple[str, ...], OneOrMore] = ()
    """Aggregator to search, in place of mean, anchored, cimil and rare. May be repeated."""
    set: dict[str, Any] = field(default_factory=dict)
    """Fix a setting (epochs=20), or search values (C=1,10) or a range (C=1..9). May be repeated."""
    search: Literal["auto", "grid", "optuna"] = "auto"
    """Drop weak networks as folds arrive (auto), fit all on every fold, or let Optuna choose."""
    trials: PositiveInt = 50
    """The most configurations that an Optuna search tries."""
    prior: Annotated[tuple[Literal["factors", "odds", "none"], ...], OneOrMore] = ()
    """How to use the side or prior column. By default, only if it helps. May be repeated."""
    beta: Annotated[tuple[Share, ...], OneOrMore, Field(min_length=1)] = (1.0, 0.9, 0.8)
    """The side prior's factor for a right or unknown side. May be repeated."""
    factor: dict[str, Share] = field(default_factory=dict)
    """VALUE=FACTOR multiplies the probability of patients with that value. May be repeated."""
    sensitivity: Share | None = None
    """Set the threshold to reach this sensitivity, rather than the best F1."""
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    """A fixed threshold on the aggregator's own uncalibrated score, times the prior."""
    gpus_per_fit: Annotated[float, Field(ge=0, le=1)] | None = None
    """Share of a GPU for each fit. A quarter, if there are GPUs and a network is searched."""
    memory_gb: PositiveFloat = 2.0
    """Memory on each node for summaries and tiles. What exceeds it is streamed from the store."""
    report: bool = True
    """Write the search's HTML report, and log it to MLflow."""


@settings
class ScreenSettings(TableSettings):
    """Ask of every column in a table whether the tissue predicts it at other hospitals."""

    _: KW_ONLY
    features: str
    """Feature set that holds the patients' tiles."""
    labels: Tables
    """A clinical table, or a matrix with a column for each patient. May be repeated."""
    target: Annotated[tuple[str, ...], OneOrMore] = ()
    """Column to screen, in place of every usable one. May be repeated."""
    event_column: str | None = None
    """The events of a single --target of times, if the two aren't named alike."""
    positive: Annotated[tuple[str, ...], OneOrMore] = ()
    """Value that counts as positive, or marks an event, in every target. May be repeated."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Cross-validation folds."""
    hospital_folds: bool | None = None
    """Keep each hospital in one fold. By default, whenever hospitals are known."""
    fdr: Share = 0.05
    """The false discovery rate up to which a target counts as a discovery."""
    seed: Seed = 0
    """Seed of the folds."""
    out: Location | None = None
    """CSV file for each target's result."""
    report: bool = True
    """Write an HTML report, and log it to MLflow."""


@settings
class EvaluateSettings(ScoringSettings):
    """Score a registered model on labelled patients that it never saw."""

    model: Location
    """models:/NAME@champion, models:/NAME/VERSION, or a model's folder."""
    _: KW_ONLY
    features: str
    """Feature set that holds the patients' tiles."""
    out: Location | None = None
    """CSV file for each patient's score."""


@settings
class CompareSettings(WorkspaceSettings):
    """Test whether two models differ on the same patients."""

    first: Location
    """A registered model, or a file of scores from `evaluate --out`."""
    second: Location
    """The other one."""
    _: KW_ONLY
    positive: str | None = None
    """The positive class of two files, where their calls don't show it."""
