"""The verb `serve`."""

import logging
import socket
from contextlib import suppress

import uvicorn

from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen, values_of, verb
from eigenslide.serving.http.app import create_app
from eigenslide.serving.http.gate import configured_token, is_loopback
from eigenslide.serving.settings import AppSettings, ServeSettings

log = logging.getLogger(__name__)

_FINISH_REQUESTS_S = 30


class Served(Frozen):
    url: str


@verb(ServeSettings)
def serve(settings: ServeSettings) -> Served:
    """Answer requests until Ctrl-C or SIGTERM. Those in hand are finished first."""
    host = settings.host
    if not is_loopback(host):
        configured_token(required_because=f"other machines can reach {host!r}")
    app = create_app(**values_of(settings, AppSettings))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, settings.port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise InputError(
            f"can't listen on {host}:{settings.port} ({error}); choose another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("Serving %s at %s; /openapi.json describes it", settings.model, url)
    # A path or a query may hold whatever a client put there, so requests are only counted.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="error",
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=_FINISH_REQUESTS_S,
    )
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
    return Served(url=url)
