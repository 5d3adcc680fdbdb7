"""Filling a template with escaped values, and with charts that lie inside the page."""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import simplejpeg
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from eigenslide.core.arrays import Array
from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.training.evaluation.scores import shown
from eigenslide.training.tasks.base import Chart

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MUTED = "#8a8f98"

_LONGEST_LABEL = 32
_LINE_STYLES: dict[str, dict[str, object]] = {
    "line": {},
    "steps": {"drawstyle": "steps-post"},
    "marked line": {"marker": "o"},
    "points": {"linestyle": "", "marker": "o", "markersize": 3, "alpha": 0.7},
}
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.edgecolor": "#dde1e6",
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    # A class may be named with dollar signs.
    "text.parse_math": False,
    "text.usetex": False,
}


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
    environment.globals |= {"release": version("eigenslide")}
    return environment.get_template(template).render(values).encode()


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def jpeg_uri(pixels: Pixels, *, quality: int) -> str:
    content = simplejpeg.encode_jpeg(pixels, quality=quality, colorsubsampling="420")
    return data_uri(content, "image/jpeg")


def chart(draw: Callable[[Axes], object], caption: str, *, x: str = "", y: str = "") -> Picture:
    content = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(3.8, 3.2))
        axes = figure.add_axes((0.16, 0.15, 0.81, 0.82), xlabel=x, ylabel=y)
        draw(axes)
        if named := [a for a in axes.get_children() if a.get_gid()]:
            labels = [_printable(str(artist.get_gid())) for artist in named]
            axes.legend(named, labels, fontsize=8)
            for artist in named:
                artist.set_gid("")
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(data_uri(content.getvalue(), "image/svg+xml"), caption)


def lines(series: Mapping[str, tuple[Array, Array]], axes: Axes, **style: Any) -> None:
    """The name goes in `gid`, since Matplotlib hides a label that starts with an underscore."""
    for name, (xs, ys) in series.items():
        axes.plot(xs, ys, gid=name, **style)


def _printable(label: str) -> str:
    text = "".join(character if character.isprintable() else " " for character in label)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def picture_of(wanted: Chart) -> Picture:
    def draw(axes: Axes) -> None:
        lines(wanted.lines, axes, **_LINE_STYLES[wanted.style])
        if wanted.unit_square:
            axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        if wanted.log:
            smallest = min(xs[xs > 0].min() for xs, _ in wanted.lines.values())
            linear_below = 10 ** np.floor(np.log10(smallest))
            axes.set_xscale("symlog", linthresh=linear_below)
            axes.set_yscale("symlog", linthresh=linear_below)
            # The scale's own labels are formulas, which these charts show as plain text.
            axes.xaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_major_formatter("{x:g}")
        if wanted.diagonal:
            ends = (
                [0, 1]
                if wanted.unit_square
                else np.quantile(np.concatenate([xs for xs, _ in wanted.lines.values()]), (0, 1))
            )
            axes.plot(ends, ends, ":", color=MUTED)
        if wanted.below:
            _write_below(axes, wanted.below)
        if not wanted.x:
            axes.set(xticks=[], yticks=[])

    return chart(draw, wanted.caption, x=wanted.x, y=wanted.y)


def _write_below(axes: Axes, numbers: Mapping[float, Sequence[int]]) -> None:
    """A row under the axis for each line, in that line's colour."""
    axes.set(position=(0.16, 0.3, 0.78, 0.67), ylim=(0, 1.02), xticks=list(numbers))
    for tick, column in numbers.items():
        for row, number in enumerate(column):
            style: Any = {"color": COLOURS[row], "ha": "center", "fontsize": 8}
            axes.text(
                tick,
                -0.27 - 0.07 * row,
                f"{number:,}",
                transform=axes.get_xaxis_transform(),
                **style,
            )
