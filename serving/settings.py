"""The settings of the verbs that use a model."""

from dataclasses import KW_ONLY
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from eigenslide.core.settings import Location, OneOrMore, settings
from eigenslide.pipelines.settings import EncoderSettings, SlideSettings
from eigenslide.training.cohorts.settings import PatientSettings

TileCount = Annotated[int, Field(ge=0, le=100)]


@settings
class ScoringSettings(PatientSettings):
    """What `predict` and the server share."""

    _: KW_ONLY
    least_tiles: PositiveInt | None = None
    """The fewest tiles that give a score, in place of the model's own number."""


@settings
class PredictSettings(SlideSettings, ScoringSettings):
    """Score patients with a model, from slides or from stored features."""

    model: Location
    """A registered model such as models:/NAME@champion, or a model's folder."""
    source: Location | None = None
    """Slides or tiles, as for embed. They are embedded by the model's own recipe."""
    _: KW_ONLY
    features: str | None = None
    """The feature set to score. With a source, the set that keeps its vectors."""
    clinical: Location | None = None
    """Table with each patient's covariates, or value for the model's prior."""
    clinical_column: str | None = None
    """The column that holds the prior's value, if it isn't named as it was in training."""
    id_column: str | None = None
    """The clinical table's column of patient ids, if it can't be told."""
    horizon: Annotated[tuple[PositiveFloat, ...], OneOrMore] = ()
    """A time to give the probability of surviving to, in the training unit. May be repeated."""
    out: Location | None = None
    """CSV file to write the scores to."""
    top_tiles: TileCount = 0
    """How many of each patient's highest-scoring tiles to list in the result."""


@settings
class HeatmapSettings(PatientSettings):
    """Draw where on each slide a model finds its evidence, from stored features."""

    model: Location
    """A registered model such as models:/NAME@champion, or a model's folder."""
    _: KW_ONLY
    features: str | None = None
    """The feature set, if not the one that the model learned from."""
    patient: Annotated[tuple[str, ...], OneOrMore] = ()
    """A patient whose slides to draw. May be repeated. Without this or --slide, all are drawn."""
    slide: Annotated[tuple[str, ...], OneOrMore] = ()
    """A slide to draw. May be repeated."""
    class_name: str | None = None
    """The class whose evidence to show, if not the positive or the most probable one."""
    top_tiles: TileCount = 12
    """How many of each slide's highest-scoring tiles to picture."""
    source: Location | None = None
    """Where the slides are, if they have moved or their features were imported."""
    out: Location | None = None
    """Folder or s3:// prefix for the files, if not heatmaps/MODEL in the workspace."""


@settings
class AppSettings(EncoderSettings, ScoringSettings):
    """What the HTTP app takes, whichever server runs it."""

    model: Location
    """models:/NAME@ALIAS, which the server follows, or a fixed version or a model's folder."""
    _: KW_ONLY
    features: str | None = None
    """The feature set of stored patients, if not the one that the model learned from."""
    slide_root: Annotated[tuple[Location, ...], OneOrMore] = ()
    """A folder or s3:// prefix under which requests may name slides. May be repeated."""
    jobs: Location | None = None
    """Folder or s3:// prefix for slide jobs, if not in the workspace. Replicas must share it."""
    most_jobs: PositiveInt = 32
    """How many slide jobs one server holds, waiting or running."""
    most_upload_gb: PositiveFloat = 10.0
    """The largest upload of slides."""
    most_vectors_mb: Annotated[float, Field(gt=0, le=2000)] = 512.0
    """The largest body of posted vectors."""
    allow_missing_recipe: bool = False
    """Score posted vectors that name no recipe, although any of the right width will then pass."""
    most_tiles: PositiveInt = 200_000
    """The most tiles of one patient, posted or found on slides."""
    poll_s: Annotated[float, Field(ge=0.1)] = 5.0
    """Seconds between looks at the alias."""


@settings
class ServeSettings(AppSettings):
    """Score patients over HTTP: from the store, from posted vectors, or from slides."""

    _: KW_ONLY
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token in EIGENSLIDE_TOKEN."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000
    """The port. With 0, a free one."""
