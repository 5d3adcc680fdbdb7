"""Displays for `embed` and `encoders`."""

from rich.console import Console

from eigenslide.cli.phrases import count, duration, show_failures, show_reasons, show_table
from eigenslide.pipelines.embed import EmbedReport
from eigenslide.pipelines.list_encoders import Catalogue
from eigenslide.store.errors import some_of
from eigenslide.store.records import IngestReport


def show_ingest(report: IngestReport, console: Console) -> None:
    stored = f"{count(report.slides_done, 'slide')} ({count(report.tiles, 'tile')})"
    skipped = f"; {report.slides_skipped:,} were done already" if report.slides_skipped else ""
    console.print(f"Stored {stored} in {', '.join(report.features)}{skipped}.", style="bold")
    if report.no_tissue:
        console.print(f"No tissue in {some_of(report.no_tissue)}.")
    if report.erased:
        console.print(f"Left out {count(len(report.erased), 'slide')} that a purge had erased.")
    show_failures("Failed", report.failures, console)


def show_embed(report: EmbedReport, console: Console) -> None:
    show_ingest(report, console)
    show_reasons("Not taken as slides", report.ignored, console)
    if report.tiles_lost:
        console.print(f"Left out {count(report.tiles_lost, 'damaged tile')}.")
    if timing := report.timing:
        busy = sum(timing.steps_s.values())
        steps = sorted(timing.steps_s.items(), key=lambda step: -step[1])
        console.print(
            f"Started in {duration(timing.startup_s)}, then worked for {duration(timing.work_s)} "
            f"with {', '.join(report.backends)}: "
            + ", ".join(f"{step} {seconds / busy:.0%}" for step, seconds in steps)
        )
    if report.masks:
        console.print(f"Tissue masks: {report.masks}")


def show_encoders(catalogue: Catalogue, console: Console) -> None:
    rows = ((e.name, e.width, e.access, e.licence, e.hub_id) for e in catalogue.encoders)
    show_table(("name", "width", "access", "licence", "hub id"), rows, console)
    console.print("\nAny timm model works too, by its name or from a local file.")
