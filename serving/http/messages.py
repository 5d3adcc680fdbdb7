"""The bodies of requests and answers, from which the OpenAPI document derives."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat
from pydantic_core import from_json

from eigenslide.core.settings import Frozen, Mpp
from eigenslide.serving.jobs.runner import MAX_SLIDES
from eigenslide.serving.settings import TileCount
from eigenslide.store.recipe import Recipe
from eigenslide.training.model.trained import Query

Text = Annotated[str, Field(min_length=1, max_length=1024)]
Coordinate = Annotated[int, Field(ge=-(2**31), lt=2**31)]
HeatmapFormat = Literal["png", "geojson"]

_FEATURES = Field(description="The feature set, if not the server's own.")


def _split(given: object) -> object:
    (text,) = given if isinstance(given, list) and len(given) == 1 else (given,)
    return text.split(",") if isinstance(text, str) else given


_JSON_IF_TEXT = BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given)
_WITH_COMMAS = BeforeValidator(_split)


class Message(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, str_max_length=1024
    )


class ScoreOptions(Message):
    clinical_value: str | None = None
    """The patient's value for the model's prior, such as the tumour's side."""
    covariates: Annotated[dict[str, str | float | None], _JSON_IF_TEXT, Field(max_length=1000)] = {}
    """The patient's value of each covariate. In a URL or a form, write it as JSON."""
    horizons: Annotated[list[PositiveFloat], _WITH_COMMAS, Field(max_length=1000)] = []
    """Times to give the probability of surviving to. In a URL or a form, use commas."""
    top_tiles: TileCount = 5
    """How many of the highest-scoring tiles to list."""

    def query(self) -> Query:
        covariates = {k: None if v is None else str(v) for k, v in self.covariates.items()}
        return Query(self.clinical_value, covariates, self.horizons, self.top_tiles)


class StoredRequest(ScoreOptions):
    patient_id: Text
    features: Annotated[Text | None, _FEATURES] = None


class VectorOptions(ScoreOptions):
    recipe: Text | None = None
    """The fingerprint of the recipe that made the vectors. If it isn't the model's, they fail."""
    allow_missing_recipe: bool = False
    """Score vectors that name no recipe, although any of the right width will then pass."""


class VectorsRequest(VectorOptions):
    vectors: list[list[float]]
    """A row for each of one patient's tiles."""
    coords: list[tuple[Coordinate, Coordinate]] | None = None
    """Each tile's x and y."""


class SlideOptions(ScoreOptions):
    slide_mpp: Mpp | None = None
    """Pixel size in µm of slides whose own is missing or absurd."""


class SlidesRequest(SlideOptions):
    slides: Annotated[list[Text], Field(min_length=1, max_length=MAX_SLIDES)]
    """One patient's slides or folders of tiles, under the server's roots."""
    regions: Text | None = None
    """A folder of GeoJSON files under the roots, for a model that learned from regions."""


class UploadRequest(SlideOptions):
    slides: list[Annotated[str, Field(json_schema_extra={"format": "binary"})]]
    """One patient's slides or tiles, and GeoJSON regions that are named after them."""


class HeatmapRequest(Message):
    slide_id: Text
    features: Annotated[Text | None, _FEATURES] = None
    format: HeatmapFormat = "png"
    class_name: str | None = None
    """The class whose evidence to show, if not the positive or the most probable one."""


class ModelFacts(Frozen):
    model: str
    version: int | None
    target: str
    task: str
    classes: tuple[str, ...]
    aggregator: str
    threshold: float | None
    prior_column: str | None
    covariates: list[str]
    least_tiles: int
    recipe_fingerprint: str
    recipe: Annotated[dict[str, Any], Field(description="How the vectors must have been made.")]


class Problem(Frozen):
    detail: str


class Health(Frozen):
    status: Literal["ok"] = "ok"


def public_recipe(recipe: Recipe) -> dict[str, Any]:
    """Without the server's paths, and without the training patients' fingerprints."""
    return recipe.model_dump(exclude={"encoding": {"source", "folds"}, "probe": True})


def problems_in(errors: Any) -> str:
    """Pydantic's errors in one line. The input is left out, since it may be huge or NaN."""
    return "; ".join(
        f"{'.'.join(str(part) for part in error['loc'] if part != 'body') or 'the body'}: "
        f"{error['msg']}"
        for error in errors[:5]
    )
