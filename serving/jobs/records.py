"""What a slide job is, the files that keep it, and where it may name slides.

pending/ID.json     an unfinished job, with what was asked and the server that holds it
finished/ID.json    its result
uploads/ID/         its slides, until it finishes
heatmaps/ID/        its pictures
servers/NAME        when a server that holds jobs was last alive
"""

import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from eigenslide.core.errors import InputError, outage
from eigenslide.core.locations import (
    absolute,
    is_remote,
    list_files,
    read_file,
    remove_file,
    remove_folder,
    write_file,
)
from eigenslide.core.settings import Frozen
from eigenslide.training.model.predictor import Answer
from eigenslide.training.model.trained import Query

_ABANDONED_UPLOAD_S = 86_400
_READS = 6


_MAX_NAME_BYTES = 255


class JobSpec(Frozen):
    slides: tuple[str, ...]
    """URIs under the roots. Empty if the slides were uploaded."""
    regions: str | None
    slide_mpp: float | None
    clinical_value: str | None
    covariates: dict[str, str | None] = {}
    horizons: tuple[float, ...] = ()
    top_tiles: int

    def query(self) -> Query:
        return Query(self.clinical_value, self.covariates, self.horizons, self.top_tiles)


class Job(Frozen):
    """One patient's slides, on their way to an answer."""

    id: str
    state: Literal["queued", "running", "done", "failed"] = "queued"
    created: datetime
    tiles_done: int = 0
    tiles_total: Annotated[int | None, Field(description="Null until tissue is found.")] = None
    answer: Answer | None = None
    heatmaps: Annotated[
        list[str], Field(description="The slides that have one, numbered from 0 in this order.")
    ] = []
    error: str | None = None


class Pending(Frozen):
    job: Job
    order: JobSpec
    server: str
    attempts: int = 0


class JobFiles:
    def __init__(self, uri: str) -> None:
        self._uri = absolute(uri)

    def uploads(self, job_id: str) -> str:
        return f"{self._uri}/uploads/{job_id}"

    def heatmap(self, job_id: str, number: int, suffix: str) -> str:
        return f"{self._uri}/heatmaps/{job_id}/{number}.{suffix}"

    def job(self, job_id: str) -> Job | None:
        # A job's result is written before it stops being pending, so this order can't miss it.
        pending = self.pending(job_id)
        return _read(f"{self._uri}/finished/{job_id}.json", Job) or (
            pending.job if pending else None
        )

    def pending(self, job_id: str) -> Pending | None:
        return _read(f"{self._uri}/pending/{job_id}.json", Pending)

    def pending_ids(self) -> set[str]:
        files = list_files(f"{self._uri}/pending")
        return {file.base_name.removesuffix(".json") for file in files if file.extension == "json"}

    def save(self, pending: Pending) -> None:
        write_file(f"{self._uri}/pending/{pending.job.id}.json", pending.model_dump_json().encode())

    def finish(self, job: Job) -> None:
        write_file(f"{self._uri}/finished/{job.id}.json", job.model_dump_json().encode())
        remove_file(f"{self._uri}/pending/{job.id}.json")
        remove_folder(self.uploads(job.id))

    def forget(self, job_id: str) -> None:
        for folder in ("pending", "finished"):
            remove_file(f"{self._uri}/{folder}/{job_id}.json")
        for folder in ("uploads", "heatmaps"):
            remove_folder(f"{self._uri}/{folder}/{job_id}")

    def drop_abandoned_uploads(self) -> None:
        """Those of servers that were killed before they had queued the job."""
        pending = self.pending_ids()
        for file in list_files(f"{self._uri}/uploads"):
            job_id = file.path.split("/")[-3]
            if job_id not in pending and time.time() - file.mtime.timestamp() > _ABANDONED_UPLOAD_S:
                remove_folder(self.uploads(job_id))

    def beat(self, server: str) -> None:
        write_file(f"{self._uri}/servers/{server}", f"{time.time():.3f}".encode())

    def silent_for_s(self, server: str) -> float:
        return time.time() - float(read_file(f"{self._uri}/servers/{server}") or 0)

    def sign_off(self, server: str) -> None:
        remove_file(f"{self._uri}/servers/{server}")


def _read[T: Frozen](uri: str, kind: type[T]) -> T | None:
    """On S3 a read is two requests, between which the file may be replaced or removed."""
    for _ in range(_READS):
        try:
            content = read_file(uri)
            return None if content is None else kind.model_validate_json(content)
        except (OSError, ValidationError) as error:
            failure = error
    raise outage("a job's file can't be read", failure)


class OutsideRootsError(InputError):
    pass


class Roots:
    """The folders and prefixes under which a request may name slides."""

    def __init__(self, roots: Iterable[str]) -> None:
        given = [absolute(root) for root in roots]
        if absent := [root for root in given if not is_remote(root) and not Path(root).is_dir()]:
            raise InputError(f"--slide-root {absent[0]!r} is not a folder")
        self._given = given
        self._real = [root if is_remote(root) else str(Path(root).resolve()) for root in given]

    def admit(self, named: str) -> str:
        """The URI to open. A relative path starts from the first root, and links are followed."""
        if not self._given:
            raise OutsideRootsError(
                "this server takes slides by upload only; start it with --slide-root to name them"
            )
        uri = named if is_remote(named) or named.startswith("/") else f"{self._given[0]}/{named}"
        uri = uri.rstrip("/")
        if not any(f"{_real(uri)}/".startswith(f"{root.rstrip('/')}/") for root in self._real):
            raise OutsideRootsError(f"{named!r} is outside the server's slide roots")
        return uri


def _real(uri: str) -> str | None:
    parts = uri.removeprefix("s3://").removeprefix("/").split("/")
    if "\0" in uri or any(p in ("", "..") or len(p.encode()) > _MAX_NAME_BYTES for p in parts):
        return None
    if is_remote(uri):
        return None if "." in parts else uri
    try:
        return str(Path(uri).resolve())
    except OSError, RuntimeError:
        return None
