"""The routes that answer at once."""

from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Query, Request, Response

from eigenslide.core.settings import given_once
from eigenslide.serving.heatmaps import FORMATS
from eigenslide.serving.http.messages import (
    HeatmapRequest,
    ModelFacts,
    StoredRequest,
    VectorOptions,
    VectorsRequest,
    public_recipe,
)
from eigenslide.serving.http.service import Service
from eigenslide.serving.http.vectors import ARROW, JSON, read_vectors
from eigenslide.training.model.predictor import Answer, ScoredSlide

VECTORS_PATH = "/v1/score/vectors"
PICTURES: dict[str, Any] = {"content": {each.media_type: {} for each in FORMATS.values()}}

_VECTOR_BODIES = {
    JSON: {"schema": VectorsRequest.model_json_schema()},
    ARROW: {"schema": {"type": "string", "format": "binary"}},
}


def scoring_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/model")
    async def describe_model() -> ModelFacts:
        """The model that answers now."""
        predictor = service.live.predictor
        model = predictor.model
        return ModelFacts(
            model=model.name,
            version=model.version,
            target=model.spec.target,
            task=model.task.name,
            classes=model.task.score_names,
            aggregator=model.spec.configuration.aggregator,
            threshold=model.threshold,
            prior_column=model.prior.column if model.prior else None,
            covariates=[covariate.name for covariate in model.covariates],
            least_tiles=predictor.least_tiles,
            recipe_fingerprint=model.recipe.fingerprint(),
            recipe=public_recipe(model.recipe),
        )

    @routes.post("/v1/score/patient")
    async def score_patient(asked: StoredRequest) -> Answer:
        """Score a patient in the store. The id is in the body, so that no proxy logs it."""

        def answer() -> Answer:
            predictor = service.live.predictor
            patient = service.patients(asked.features, predictor.model).patient(asked.patient_id)
            return patient.answer(predictor, asked.query())

        return service.metrics.count_answer(await service.compute(answer))

    @routes.post(
        VECTORS_PATH, openapi_extra={"requestBody": {"required": True, "content": _VECTOR_BODIES}}
    )
    async def score_vectors(request: Request, query: Annotated[VectorOptions, Query()]) -> Answer:
        """Score one patient's vectors: JSON, or an Arrow stream with a column `vector`."""
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type not in _VECTOR_BODIES:
            raise HTTPException(415, f"set Content-Type to {JSON} or {ARROW}")

        given = query.model_dump(include=set(given_once(request.query_params.multi_items())))
        body = bytearray()

        def answer() -> Answer:
            predictor = service.live.predictor
            recipe = predictor.model.recipe
            bag, options = read_vectors(body, media_type, given, recipe, service.settings)
            return predictor.answer(bag, options.query())

        async with service.bodies:
            # Joining the pieces at the end would hold the body twice, and block the event loop.
            async for piece in request.stream():
                body += piece
            return service.metrics.count_answer(await service.compute(answer))

    @routes.post("/v1/heatmap", response_class=Response, responses={200: PICTURES})
    async def draw_heatmap(asked: HeatmapRequest) -> Response:
        """A stored slide's tile scores, over the slide or as QuPath GeoJSON."""
        draw, media_type = FORMATS[asked.format]

        def scored() -> ScoredSlide:
            model = service.live.predictor.model
            patient = service.patients(asked.features, model).patient_of(asked.slide_id)
            slides = patient.scored_slides(model, class_index=model.class_index(asked.class_name))
            return next(slide for slide in slides if slide.record.slide_id == asked.slide_id)

        drawn = await to_thread.run_sync(service.drawing.run, draw, await service.compute(scored))
        return Response(drawn, media_type=media_type)

    return routes
