"""The app under Ray Serve. Its import path is `eigenslide.serving.ray_serve:application`."""

from typing import Any

from ray import serve
from ray.serve import Application

from eigenslide.core.settings import validated
from eigenslide.serving.settings import AppSettings

_MAX_REQUESTS = 64


def application(args: dict[str, Any]) -> Application:
    """`args` are the settings of `serve`, without `host` and `port`."""
    validated(AppSettings, **args)

    def build() -> Any:
        from eigenslide.serving.http.app import create_app
        from eigenslide.serving.http.gate import configured_token

        configured_token(required_because="Ray Serve is reached from other machines")
        return create_app(**args)

    # Ray's access log would hold each request's path and query.
    deployment = serve.deployment(
        name="eigenslide",
        max_ongoing_requests=_MAX_REQUESTS,
        logging_config={"enable_access_log": False},
    )
    return deployment(serve.ingress(build)()).bind()
