"""Filling a template. Every value is escaped, and every picture lies inside the page."""

from base64 import b64encode
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

import simplejpeg
from jinja2 import Environment, PackageLoader, StrictUndefined

from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.training.evaluation.scores import TITLES, shown


class Picture(NamedTuple):
    uri: str
    caption: str


class Grid(NamedTuple):
    """A table."""

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


def render(template: str, **values: object) -> bytes:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shown": shown, "thousands": "{:,}".format}
    environment.globals |= {"TITLES": TITLES, "release": version("eigenslide")}
    return environment.get_template(template).render(values).encode()


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def jpeg_uri(pixels: Pixels, *, quality: int) -> str:
    content = simplejpeg.encode_jpeg(pixels, quality=quality, colorsubsampling="420")
    return data_uri(content, "image/jpeg")
