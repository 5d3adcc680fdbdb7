"""The routes of slide jobs, and putting uploaded files where a job finds them."""

import re
import shutil
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Path, Request, Response
from starlette.datastructures import UploadFile

from eigenslide.core.errors import InputError, NotFoundError
from eigenslide.core.locations import filesystem, is_remote, read_file
from eigenslide.core.settings import given_once
from eigenslide.core.tables import TABLE_SUFFIXES
from eigenslide.pipelines.slides.formats import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from eigenslide.pipelines.sources.listing import ABSENT, look_up
from eigenslide.serving.heatmaps import FORMATS
from eigenslide.serving.http.messages import (
    HeatmapFormat,
    SlideOptions,
    SlidesRequest,
    UploadRequest,
)
from eigenslide.serving.http.scoring_routes import PICTURES
from eigenslide.serving.http.service import Service
from eigenslide.serving.jobs.records import Job, JobSpec
from eigenslide.serving.jobs.runner import MAX_SLIDES, UPLOADED_REGIONS, UPLOADED_SLIDES
from eigenslide.training.model.predictor import slide_recipe

MAX_FILES = 1000

# These are text that names other files, which could lie anywhere on the server.
_INDEX_SUFFIXES = {".mrxs", ".vms", ".vmu"}
_SUFFIXES = sorted({*SLIDE_SUFFIXES, *IMAGE_SUFFIXES} - _INDEX_SUFFIXES)
_REGIONS_SUFFIX = ".geojson"
_MAX_NAME_BYTES, _HEAD_BYTES = 200, 4096

UPLOAD_PATH = "/v1/uploads"

JobId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]

_FORM = "multipart/form-data"
_UPLOAD_BODY = {"required": True, "content": {_FORM: {"schema": UploadRequest.model_json_schema()}}}


def job_routes(service: Service) -> APIRouter:
    routes, jobs = APIRouter(), service.jobs

    def spec_of(asked: SlideOptions, slides: Sequence[str], regions: str | None) -> JobSpec:
        """Whatever can be refused now is, rather than after a wait in the queue."""
        model = service.live.predictor.model
        if slide_recipe(model)[0].annotated_regions != bool(regions):
            raise InputError(
                "the model learned from whole slides; leave out the regions"
                if regions
                else "the model learned from annotated regions; give each slide's GeoJSON"
            )
        model.check(query := asked.query())
        return JobSpec(
            slides=tuple(slides), regions=regions, slide_mpp=asked.slide_mpp, **vars(query)
        )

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
        spec = spec_of(asked, slides, asked.regions and existing(asked.regions))
        with jobs.place() as job_id:
            return accepted(jobs.submit(job_id, spec), request, response)

    @routes.post(UPLOAD_PATH, status_code=202, openapi_extra={"requestBody": _UPLOAD_BODY})
    async def upload_slides(request: Request, response: Response) -> Job:
        """Queue one patient's slides, which are in the request."""
        if not request.headers.get("content-type", "").lower().startswith(_FORM):
            raise HTTPException(415, f"send the slides as {_FORM}")
        slide_recipe(service.live.predictor.model)

        def submit(job_id: str, files: list[UploadFile], asked: SlideOptions) -> Job:
            folder, places = jobs.files.uploads(job_id), _upload_places(files)
            has_regions = any(place.startswith(UPLOADED_REGIONS) for place in places)
            spec = spec_of(asked, (), f"{folder}/{UPLOADED_REGIONS}" if has_regions else None)
            try:
                _save_uploads(files, places, folder)
                return jobs.submit(job_id, spec)
            except OSError:
                jobs.delete(job_id)
                raise

        with jobs.place() as job_id:
            async with request.form(max_files=MAX_FILES, max_fields=10) as form:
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
        job_id: JobId, number: Annotated[int, Path(ge=0, lt=MAX_SLIDES)], suffix: HeatmapFormat
    ) -> Response:
        """The heatmap of one of a finished job's slides."""
        if content := read_file(jobs.files.heatmap(job_id, number, suffix)):
            return Response(content, media_type=FORMATS[suffix].media_type)
        raise NotFoundError(f"job {job_id} has no heatmap {number}")

    return routes


def _upload_places(files: Sequence[UploadFile]) -> list[str]:
    """Each file's place under the job's folder."""
    places = []
    for file in files:
        given = PurePosixPath((file.filename or "").replace("\\", "/")).name
        name = re.sub(r"[^\w.()+, -]", "_", given).lstrip(". ")
        suffix = PurePosixPath(name).suffix.lower()
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise InputError(f"a file's name is over {_MAX_NAME_BYTES} bytes long")
        if suffix != _REGIONS_SUFFIX and (suffix not in _SUFFIXES or _is_text(file)):
            raise HTTPException(
                415,
                f"{name!r} is not a slide that can be uploaded; send {', '.join(_SUFFIXES)}, and "
                "name slides of other formats by URI",
            )
        places.append(
            f"{UPLOADED_REGIONS if suffix == _REGIONS_SUFFIX else UPLOADED_SLIDES}/{name}"
        )
    if not any(place.startswith(UPLOADED_SLIDES) for place in places):
        raise InputError("send one or more slides as files in the field 'slides'")
    if len({place.casefold() for place in places}) < len(places):
        raise InputError("two of the files have one name; rename one")
    return places


def _save_uploads(files: Sequence[UploadFile], places: Sequence[str], folder: str) -> None:
    for file, place in zip(files, places, strict=True):
        system, path = filesystem(f"{folder}/{place}")
        if not is_remote(folder):
            system.create_dir(path.rpartition("/")[0])
        with system.open_output_stream(path, compression=None) as copy:
            shutil.copyfileobj(file.file, copy, 16 << 20)


def _is_text(file: UploadFile) -> bool:
    head = file.file.read(_HEAD_BYTES)
    file.file.seek(0)
    return b"\0" not in head
