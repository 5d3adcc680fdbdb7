"""What every request passes: the token, the limit on its size, and the count in the metrics.

An error that no route handles gets its status here.
"""

import ipaddress
import json
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress

import anyio
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eigenslide.core.errors import EigenslideError, InputError, JobError, NotFoundError
from eigenslide.serving.http.messages import problems_in
from eigenslide.serving.http.service import Metrics
from eigenslide.serving.jobs.queue import QueueFullError, log_error
from eigenslide.serving.jobs.records import OutsideRootsError

_RETRY_SOON = {"Retry-After": "10"}

TOKEN_VARIABLE, MIN_TOKEN_LENGTH = "EIGENSLIDE_TOKEN", 16
OPEN_PATHS = ("/healthz", "/readyz")
MAX_BODY_BYTES = 10**6
BODY_TIMEOUT_S = 60


class TooLargeError(InputError):
    pass


_STATUSES = ((OutsideRootsError, 403), (NotFoundError, 404), (TooLargeError, 413))


def configured_token(*, required_because: str | None = None) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if (token or required_because) and len(token) < MIN_TOKEN_LENGTH:
        raise InputError(
            f"{required_because or 'a short token can be guessed'}, so {TOKEN_VARIABLE} must hold "
            f"a token of {MIN_TOKEN_LENGTH} characters or more; `openssl rand -hex 32` makes one"
        )
    return token or None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


class Gate:
    def __init__(
        self, app: ASGIApp, *, token: str | None, limits: Mapping[str, int], metrics: Metrics
    ) -> None:
        """`limits` has the largest body of each path that takes more than usual."""
        self._app, self._token, self._limits, self._metrics = app, token, limits, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, status = time.perf_counter(), 0

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        request = Request(scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            if path not in OPEN_PATHS:
                self._admit(request)
            limited = _limited(request, receive, self._limits.get(path, MAX_BODY_BYTES))
            await self._app(scope, limited, noting_status)
        except Exception as error:
            response = refusal(error)
            if not status:
                await response(scope, receive, noting_status)
        # The route's pattern, since a path that matches none may hold anything.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.count_request(route, status, time.perf_counter() - began)

    def _admit(self, request: Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.strip().encode("latin-1"), self._token.encode())
            if not matches or scheme.lower() != "bearer":
                message = "send the server's token as 'Authorization: Bearer TOKEN'"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            return
        # A web page can make its reader's browser call loopback, under its own name or origin.
        host = request.headers.get("host", "")
        name = host if host.endswith("]") or ":" not in host else host.rpartition(":")[0]
        local = is_loopback(name) and (request.client is None or is_loopback(request.client.host))
        if not local or "origin" in request.headers:
            raise HTTPException(
                403, f"without {TOKEN_VARIABLE}, only programs on the server's machine may call it"
            )


def _limited(request: Request, receive: Receive, max_bytes: int) -> Receive:
    too_large = HTTPException(413, f"the body is over this path's limit of {max_bytes:,} bytes")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and float(stated) > max_bytes:
        raise too_large
    received = 0

    async def limited() -> Message:
        nonlocal received
        with anyio.move_on_after(BODY_TIMEOUT_S):
            message = await receive()
            if (received := received + len(message.get("body", b""))) > max_bytes:
                raise too_large
            return message
        raise HTTPException(408, f"no more of the body came for {BODY_TIMEOUT_S} s")

    return limited


def refusal(error: Exception) -> Response:
    match error:
        case HTTPException():
            return _problem(error.status_code, error.detail, error.headers)
        case RequestValidationError() | ValidationError():
            return _problem(422, problems_in(error.errors()))
        case ClientDisconnect():
            return _problem(400, "the client left before its request was whole")
        case QueueFullError():
            return _problem(429, str(error), _RETRY_SOON)
        case EigenslideError() if not isinstance(error, JobError):
            status = next((s for kind, s in _STATUSES if isinstance(error, kind)), 422)
            return _problem(status, str(error))
    log_error("a request", error)
    if isinstance(error, JobError | OSError):
        return _problem(503, "the server's storage failed; try again later", _RETRY_SOON)
    return _problem(500, f"the server met a {type(error).__name__}; its log says where")


def _problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")
