"""Which status answers which error."""

import json
from collections.abc import Mapping

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from eigenslide.serving.http.messages import problems_in
from eigenslide.serving.jobs.queue import QueueFullError
from eigenslide.serving.jobs.roots import OutsideRootsError
from eigenslide.serving.private_log import log_error
from eigenslide.store.errors import EigenslideError, InputError, JobError, NotFoundError

_RETRY_SOON = {"Retry-After": "10"}


class TooLargeError(InputError):
    pass


_STATUSES = ((OutsideRootsError, 403), (NotFoundError, 404), (TooLargeError, 413))


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


def refusal(error: Exception) -> Response:
    match error:
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case RequestValidationError() | ValidationError():
            return problem(422, problems_in(error.errors()))
        case ClientDisconnect():
            return problem(400, "the client left before its request was whole")
        case QueueFullError():
            return problem(429, str(error), _RETRY_SOON)
        case EigenslideError() if not isinstance(error, JobError):
            status = next((s for kind, s in _STATUSES if isinstance(error, kind)), 422)
            return problem(status, str(error))
    log_error("a request", error)
    if isinstance(error, JobError | OSError):
        return problem(503, "the server's storage failed; try again later", _RETRY_SOON)
    return problem(500, f"the server met a {type(error).__name__}; its log says where")
