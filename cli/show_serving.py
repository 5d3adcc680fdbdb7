"""The displays for `serve` and `heatmap`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console

from eigenslide.cli.phrases import count
from eigenslide.store.errors import some_of

if TYPE_CHECKING:
    from eigenslide.serving.heatmaps.heatmap import Heatmaps
    from eigenslide.serving.serve import Served


def show_served(result: Served, console: Console) -> None:
    console.print(f"Stopped serving at {result.url}.")


def show_heatmaps(result: Heatmaps, console: Console) -> None:
    console.print(f"Drew {count(len(result.heatmaps), 'slide')} in {result.folder}.", style="bold")
    console.print("Red is a patient's highest tile score and blue the lowest, whatever the call.")
    if unplaced := [each.slide_id for each in result.heatmaps if "png" not in each.files]:
        console.print(f"No overlay, as their tiles have no place on a slide: {some_of(unplaced)}.")
