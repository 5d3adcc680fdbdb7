"""The FastAPI app, which uvicorn and Ray Serve both run."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette import exceptions

from eigenslide.core.settings import verb
from eigenslide.serving.http.gate import Gate, configured_token, refusal
from eigenslide.serving.http.job_routes import UPLOAD_PATH, job_routes
from eigenslide.serving.http.messages import Health, Problem
from eigenslide.serving.http.scoring_routes import VECTORS_PATH, scoring_routes
from eigenslide.serving.http.service import Service
from eigenslide.serving.settings import AppSettings

_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        400: "The request can't be parsed",
        401: "The token is missing or wrong",
        403: "The slide is outside the roots, or the caller isn't local",
        404: "There is no such patient, slide or job",
        413: "The body, or its number of tiles, is over the limit",
        415: "The body's or the file's type isn't taken",
        422: "The request is wrong",
        429: "The queue is full",
        503: "The storage failed",
    }.items()
}


@verb(AppSettings)
def create_app(settings: AppSettings) -> FastAPI:
    """The ASGI app. Without a token in EIGENSLIDE_TOKEN, it answers local programs only."""
    token, service = configured_token(), Service(settings)
    app = FastAPI(
        title="eigenslide",
        version=version("eigenslide"),
        lifespan=service.running,
        # Their pages would load scripts from the internet.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )

    @app.get("/healthz")
    async def health() -> Health:
        """The server is alive."""
        return Health()

    @app.get("/readyz", responses={503: {"model": Problem}})
    async def readiness() -> Health:
        """A model is loaded, and jobs are being run."""
        if not service.jobs.is_working:
            raise HTTPException(503, "the queue of jobs isn't running")
        return Health()

    # The gate checks the token. This only puts it in the OpenAPI document.
    guarded = [Depends(HTTPBearer(auto_error=False))] if token else []

    @app.get("/metrics", response_class=Response, dependencies=guarded)
    async def metrics() -> Response:
        """In Prometheus's format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for routes in (scoring_routes(service), job_routes(service)):
        app.include_router(routes, dependencies=guarded, responses=_PROBLEMS)
    for kind in (RequestValidationError, exceptions.HTTPException):
        app.add_exception_handler(kind, _refuse)
    limits = {
        VECTORS_PATH: int(settings.most_vectors_mb * 1e6),
        UPLOAD_PATH: int(settings.most_upload_gb * 1e9),
    }
    app.add_middleware(Gate, token=token, limits=limits, metrics=service.metrics)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    return refusal(error)
