"""The routes of slide jobs."""

from collections.abc import Sequence
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Path, Request, Response
from starlette.datastructures import UploadFile

from eigenslide.pipelines.sources.listing import look_up
from eigenslide.pipelines.sources.records import ABSENT
from eigenslide.serving.heatmaps.drawing import FORMATS
from eigenslide.serving.http import uploads
from eigenslide.serving.http.messages import (
    HeatmapFormat,
    SlideOptions,
    SlidesRequest,
    UploadRequest,
)
from eigenslide.serving.http.scoring_routes import PICTURES
from eigenslide.serving.http.service import Service
from eigenslide.serving.jobs.records import Job, Order
from eigenslide.serving.jobs.steps import MOST_SLIDES, UPLOADED_REGIONS
from eigenslide.store.errors import InputError, NotFoundError
from eigenslide.store.locations import read_file
from eigenslide.store.settings import given_once
from eigenslide.store.tables import TABLE_SUFFIXES
from eigenslide.training.model_encoder import slide_recipe

UPLOAD_PATH = "/v1/uploads"

JobId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]

_FORM = "multipart/form-data"
_UPLOAD_BODY = {"required": True, "content": {_FORM: {"schema": UploadRequest.model_json_schema()}}}


def job_routes(service: Service) -> APIRouter:
    routes, jobs = APIRouter(), service.jobs

    def order_of(asked: SlideOptions, slides: Sequence[str], regions: str | None) -> Order:
        """Whatever can be refused now is, rather than after a wait in the queue."""
        model = service.live.predictor.model
        if slide_recipe(model)[0].annotated_regions != bool(regions):
            raise InputError(
                "the model learned from whole slides; leave out the regions"
                if regions
                else "the model learned from annotated regions; give each slide's GeoJSON"
            )
        model.prior_value(asked.clinical_value)
        options = {name: getattr(asked, name) for name in SlideOptions.model_fields}
        return Order(slides=tuple(slides), regions=regions, **options)

    def existing(named: str) -> str:
        uri = service.roots.admit(named)
        if (file := look_up(uri)) and file.size_bytes == ABSENT:
            raise NotFoundError(f"there is nothing at {named!r}")
        if file and uri.lower().endswith(TABLE_SUFFIXES):
            raise InputError(f"{named!r} is a table; name the slides themselves")
        return uri

    def accepted(job: Job, request: Request, response: Response) -> Job:
        response.headers["Location"] = request.url_for("read_job", job_id=job.id).path
        return job

    @routes.post("/v1/jobs", status_code=202)
    def name_slides(asked: SlidesRequest, request: Request, response: Response) -> Job:
        """Queue one patient's slides, which lie under the server's roots."""
        slides = [existing(named) for named in asked.slides]
        order = order_of(asked, slides, asked.regions and existing(asked.regions))
        with jobs.place() as job_id:
            return accepted(jobs.submit(job_id, order), request, response)

    @routes.post(UPLOAD_PATH, status_code=202, openapi_extra={"requestBody": _UPLOAD_BODY})
    async def upload_slides(request: Request, response: Response) -> Job:
        """Queue one patient's slides, which are in the request."""
        if not request.headers.get("content-type", "").lower().startswith(_FORM):
            raise HTTPException(415, f"send the slides as {_FORM}")
        slide_recipe(service.live.predictor.model)

        def submit(job_id: str, files: list[UploadFile], asked: SlideOptions) -> Job:
            folder, places = jobs.files.uploads(job_id), uploads.names_for(files)
            has_regions = any(place.startswith(UPLOADED_REGIONS) for place in places)
            order = order_of(asked, (), f"{folder}/{UPLOADED_REGIONS}" if has_regions else None)
            try:
                uploads.keep(files, places, folder)
                return jobs.submit(job_id, order)
            except OSError:
                jobs.delete(job_id)
                raise

        with jobs.place() as job_id:
            async with request.form(max_files=uploads.MOST_FILES, max_fields=10) as form:
                parts = form.multi_items()
                files = [part for _, part in parts if isinstance(part, UploadFile)]
                fields = given_once((name, part) for name, part in parts if isinstance(part, str))
                asked = SlideOptions.model_validate(fields)
                job = await to_thread.run_sync(submit, job_id, files, asked)
        return accepted(job, request, response)

    @routes.get("/v1/jobs/{job_id}")
    def read_job(job_id: JobId) -> Job:
        """A job's progress, and in the end its answer."""
        if job := jobs.files.job(job_id):
            return job
        raise NotFoundError(f"there is no job {job_id}")

    @routes.delete("/v1/jobs/{job_id}", status_code=204)
    def delete_job(job_id: JobId) -> None:
        """Stop a job, and erase its slides and its result."""
        jobs.delete(read_job(job_id).id)

    @routes.get(
        "/v1/jobs/{job_id}/heatmaps/{number}.{suffix}",
        response_class=Response,
        responses={200: PICTURES},
    )
    def read_heatmap(
        job_id: JobId, number: Annotated[int, Path(ge=0, lt=MOST_SLIDES)], suffix: HeatmapFormat
    ) -> Response:
        """The heatmap of one of a finished job's slides."""
        if content := read_file(jobs.files.heatmap(job_id, number, suffix)):
            return Response(content, media_type=FORMATS[suffix].media_type)
        raise NotFoundError(f"job {job_id} has no heatmap {number}")

    return routes
