"""One patient's answer, whether `predict`, MLflow or the server asks for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from eigenslide.core.arrays import Array, mean_tile
from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen
from eigenslide.pipelines.encoders import EncoderSpec, encoder_for
from eigenslide.pipelines.encoders.finetuned import kept_in
from eigenslide.store.layout import Bag, SlideRecord
from eigenslide.store.recipe import Encoding, Tiling
from eigenslide.training.data.bags import thinned
from eigenslide.training.model.trained import Query, Summarise, TrainedModel, computed

_SCALE_PERCENTILES = (1, 99)

NO_TISSUE = "too little tissue: none was found"


@dataclass(frozen=True)
class ScoredSlide:
    record: SlideRecord
    coords: Array
    scores: Array
    scale: tuple[float, float]
    """The scores of the coldest and the hottest colour. All of a patient's slides share them."""

    @property
    def heat(self) -> Array:
        """Each tile's place on the scale, from 0 to 1."""
        low, high = self.scale
        return np.asarray(np.clip((self.scores - low) / ((high - low) or 1), 0, 1))


def best_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def by_slide(bag: Bag, scores: Array, records: Sequence[SlideRecord]) -> list[ScoredSlide]:
    """`records` are those of the bag's slides, in its order."""
    low, high = np.percentile(scores, _SCALE_PERCENTILES)
    if low == high:
        low, high = scores.min(), scores.max()
    rows = (bag.slide_index == place for place in range(len(records)))
    return [
        ScoredSlide(record, bag.coords[own], scores[own], (float(low), float(high)))
        for record, own in zip(records, rows, strict=True)
    ]


class TopTile(Frozen):
    index: Annotated[int, Field(description="Its place among the patient's tiles, from 0.")]
    slide_id: str | None
    x: Annotated[int | None, Field(description="Of its top-left corner, in level-0 pixels.")]
    y: int | None
    score: Annotated[float, Field(description="Ranks one patient's tiles. Higher is more.")]


class Answer(Frozen):
    """A patient's score, or the reason why there is none. The task says which fields it fills."""

    model_config = ConfigDict(extra="allow")

    model: str
    version: int | None
    probability: Annotated[
        float | None,
        Field(description="Of the positive class, or of more than two the predicted one."),
    ] = None
    image_probability: Annotated[
        float | None, Field(description="Without prior or covariates.")
    ] = None
    probabilities: dict[str, float] = {}
    prediction: Annotated[str | float | None, Field(description="A class, or a measurement.")] = (
        None
    )
    image_prediction: Annotated[float | None, Field(description="Without covariates.")] = None
    risk: Annotated[float | None, Field(description="A log hazard ratio. Higher is earlier.")] = (
        None
    )
    image_risk: Annotated[float | None, Field(description="Without covariates.")] = None
    risk_group: str | None = None
    survival: Annotated[
        dict[str, float], Field(description="The probability at each horizon.")
    ] = {}
    threshold: float | None
    clinical_absent: Annotated[
        bool, Field(description="The prior or a covariate got no value that the model knows.")
    ]
    slides: int
    tiles: int
    top_tiles: list[TopTile] = []
    unlike_training: Annotated[
        bool | None,
        Field(description="A slide is unlike those in training. Null if the model can't tell."),
    ] = None
    trained_on: Annotated[
        bool | None,
        Field(
            description="The model learned from this patient or one of these slides, so the score "
            "flatters it. Null for posted vectors."
        ),
    ] = None
    not_scored: Annotated[str | None, Field(description="Why there is no score.")] = None


def loose_bag(vectors: Array, coords: Array | None = None) -> Bag:
    """The bag of vectors that came without slides, and perhaps without places."""
    coords = np.empty((0, 2), np.int32) if coords is None else coords
    return Bag(vectors, coords, (), np.zeros(len(vectors), np.int32))


class Predictor:
    """Any number of threads may ask at once."""

    def __init__(self, model: TrainedModel, *, least_tiles: int | None = None) -> None:
        self.model = model
        self.least_tiles = least_tiles or model.spec.least_tiles

    def answer(self, bag: Bag, query: Query, *, summarise: Summarise = computed) -> Answer:
        return self.explained(bag, query, summarise=summarise, always=False)[0]

    def explained(
        self, bag: Bag, query: Query, *, summarise: Summarise = computed, always: bool = True
    ) -> tuple[Answer, Array]:
        """The answer and each tile's score. Without `always`, only if the query needs them."""
        model, evidence = self.model, np.empty(0)
        if len(bag) < self.least_tiles:
            reason = f"too little tissue: {len(bag)} tiles, and a score needs {self.least_tiles}"
            return self.no_score(reason, query, slides=len(bag.slide_ids), tiles=len(bag)), evidence
        if always or query.top_tiles:
            scores, evidence = model.explain(bag.features, summarise=summarise)
        else:
            scores = model.scores(bag.features, summarise)
        answer = Answer(
            **model.decide(scores, query),
            model=model.name,
            version=model.version,
            threshold=model.threshold,
            clinical_absent=model.lacks_clinical(query),
            slides=len(bag.slide_ids),
            tiles=len(bag),
            top_tiles=_best(bag, evidence, query.top_tiles),
            unlike_training=self._unlike(bag),
        )
        return answer, evidence

    def no_score(self, reason: str, query: Query, *, slides: int, tiles: int) -> Answer:
        model = self.model
        return Answer(
            model=model.name,
            version=model.version,
            threshold=model.threshold,
            clinical_absent=model.lacks_clinical(query),
            slides=slides,
            tiles=tiles,
            not_scored=reason,
        )

    def _unlike(self, bag: Bag) -> bool | None:
        if (detector := self.model.detector) is None:
            return None
        tiles = bag.features[:, self.model.recipe.block(0)]
        slides = np.split(tiles, np.flatnonzero(np.diff(bag.slide_index)) + 1)
        return any(detector.is_outlier(mean_tile(thinned(slide))) for slide in slides)


def _best(bag: Bag, scores: Array, count: int) -> list[TopTile]:
    best = []
    for index in best_first(scores)[:count].tolist():
        x, y = bag.coords[index].tolist() if len(bag.coords) else (None, None)
        slide_id = bag.slide_ids[bag.slide_index[index]] if bag.slide_ids else None
        best.append(TopTile(index=index, slide_id=slide_id, x=x, y=y, score=scores[index]))
    return best


def slide_recipe(model: TrainedModel) -> tuple[Tiling, Encoding]:
    if model.recipe.tiling is None or model.recipe.encoding is None:
        raise InputError(
            f"model {model.name!r} learned from imported features, so it has no encoder to read "
            "slides with; import the new patients' features and score those"
        )
    return model.recipe.tiling, model.recipe.encoding


def weights_for(model: TrainedModel, store_uri: str, given: str | None) -> str | None:
    """Where the encoder's weights are now, if not where the recipe says."""
    return given or model.encoder_weights or kept_in(store_uri, model.recipe)


def encoder_of(model: TrainedModel, store_uri: str, *, weights: str | None) -> EncoderSpec:
    return encoder_for(slide_recipe(model)[1], weights=weights_for(model, store_uri, weights))
