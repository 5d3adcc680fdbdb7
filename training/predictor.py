"""One patient's answer, whether `predict`, MLflow or the server asks for it."""

from typing import Annotated

import numpy as np
from pydantic import Field

from eigenslide.store.recipe import Frozen
from eigenslide.store.records import Bag
from eigenslide.training.aggregators.bags import Array, mean_tile
from eigenslide.training.model import Summarise, TrainedModel, computed
from eigenslide.training.tile_samples import thinned
from eigenslide.training.tile_scores import best_first

NO_TISSUE = "too little tissue: none was found"


class TopTile(Frozen):
    index: Annotated[int, Field(description="Its place among the patient's tiles, from 0.")]
    slide_id: str | None
    x: Annotated[int | None, Field(description="Of its top-left corner, in level-0 pixels.")]
    y: int | None
    score: Annotated[float, Field(description="Ranks one patient's tiles. Higher is more.")]


class Answer(Frozen):
    """A patient's score, or the reason why there is none."""

    model: str
    version: int | None
    probability: Annotated[
        float | None,
        Field(description="Of the positive class, or of more than two the predicted one."),
    ] = None
    image_probability: Annotated[float | None, Field(description="Before the prior.")] = None
    probabilities: dict[str, float] = {}
    prediction: str | None = None
    threshold: float | None
    clinical_absent: Annotated[
        bool, Field(description="The model has a prior, but got no value that the prior knows.")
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

    def answer(
        self,
        bag: Bag,
        clinical_value: str | None = None,
        *,
        top_tiles: int = 0,
        summarise: Summarise = computed,
    ) -> Answer:
        if len(bag) < self.least_tiles:
            reason = f"too little tissue: {len(bag)} tiles, and a score needs {self.least_tiles}"
            return self.no_score(reason, clinical_value, slides=len(bag.slide_ids), tiles=len(bag))
        model = self.model
        if top_tiles:
            own, scores = model.explain(bag.features, summarise=summarise)
        else:
            own, scores = model.own_probabilities(bag.features, summarise), np.empty(0)
        return Answer(
            **dict(model.decide(own, clinical_value)),
            model=model.name,
            version=model.version,
            threshold=model.threshold,
            slides=len(bag.slide_ids),
            tiles=len(bag),
            top_tiles=_best(bag, scores, top_tiles),
            unlike_training=self._unlike(bag),
        )

    def no_score(
        self, reason: str, clinical_value: str | None, *, slides: int, tiles: int
    ) -> Answer:
        model = self.model
        return Answer(
            model=model.name,
            version=model.version,
            threshold=model.threshold,
            clinical_absent=model.prior is not None and model.prior_value(clinical_value) is None,
            slides=slides,
            tiles=tiles,
            not_scored=reason,
        )

    def _unlike(self, bag: Bag) -> bool | None:
        if (reference := self.model.reference) is None:
            return None
        tiles = bag.features[:, self.model.recipe.block(0)]
        slides = np.split(tiles, np.flatnonzero(np.diff(bag.slide_index)) + 1)
        return any(reference.is_unlike(mean_tile(thinned(slide))) for slide in slides)


def _best(bag: Bag, scores: Array, count: int) -> list[TopTile]:
    best = []
    for index in best_first(scores)[:count].tolist():
        x, y = bag.coords[index].tolist() if len(bag.coords) else (None, None)
        slide_id = bag.slide_ids[bag.slide_index[index]] if bag.slide_ids else None
        best.append(TopTile(index=index, slide_id=slide_id, x=x, y=y, score=scores[index]))
    return best
