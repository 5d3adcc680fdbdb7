"""The display for `export`."""

from rich.console import Console

from eigenslide.cli.phrases import count, show_reasons
from eigenslide.store.errors import some_of
from eigenslide.store.exchange.exporting import ExportReport


def show_export(report: ExportReport, console: Console) -> None:
    written = f"{count(report.slides_done, 'slide')} ({count(report.tiles, 'tile')})"
    skipped = f"; {report.slides_skipped:,} were there already" if report.slides_skipped else ""
    console.print(f"Wrote {written} to {report.folder}{skipped}.", style="bold")
    console.print(f"Slides and patients: {report.table}")
    if report.no_tissue:
        console.print(f"Empty, and not in the table: {some_of(report.no_tissue)}.")
    show_reasons("Renamed to make a file name", report.renamed, console)
