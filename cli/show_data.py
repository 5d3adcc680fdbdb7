"""How the commands about slides, tables and the store show their results."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from eigenslide.core.errors import some_of

if TYPE_CHECKING:
    from eigenslide.pipelines.embed import EmbedReport
    from eigenslide.pipelines.encoders.records import Catalogue
    from eigenslide.pipelines.pictures import Matches
    from eigenslide.store.exchange.exporting import ExportReport
    from eigenslide.store.layout import Failure, IngestReport
    from eigenslide.store.recipe import Recipe
    from eigenslide.store.upkeep.clean import Cleaned, Reassigned
    from eigenslide.store.upkeep.status import Listing, Status, VerifyReport
    from eigenslide.training.describe_cohort import CohortReport
    from eigenslide.training.erasure.deletion import Deleted
    from eigenslide.training.reports.cohort_report import QualityReport
    from eigenslide.training.store_tags import Tags

MAX_LISTED = 20

_MAX_NAMES = 10


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    console.print(table)


def show_reasons(title: str, reasons: Mapping[str, str], console: Console) -> None:
    if reasons:
        console.print(f"{title} ({len(reasons):,}):", style="bold")
    for name, reason in islice(reasons.items(), MAX_LISTED):
        console.print(f"  {name}: {reason}")
    if len(reasons) > MAX_LISTED:
        console.print(f"  and {len(reasons) - MAX_LISTED:,} more, which --json lists")


def show_failures(title: str, failures: Sequence[Failure], console: Console) -> None:
    show_reasons(title, {failure.slide_id: failure.reason for failure in failures}, console)


def show_cohort(result: CohortReport, console: Console) -> None:
    rows = {
        "Table": repr(result.table),
        "Id column": repr(result.id_column),
        "Patients": f"{result.patients:,} with a label in {result.target!r}",
        "Task": "; ".join(filter(None, [result.task, result.labels])),
        "Classes": _counts(result.classes),
        "Positive": repr(result.positive) if result.positive else "",
        **{f"Covariate {name!r}": text for name, text in result.covariates.items()},
        "Hospitals": _counts(result.hospitals),
        "Prior reads": _counts(result.clinical),
        "Splits": _counts(result.splits),
        "Folds": _counts(result.folds),
        "Left out": _ids(result.excluded),
    }
    if match := result.match:
        rows |= {
            "Matched": f"{match.patients:,} patients with {match.slides:,} slides",
            "Matched classes": _counts(match.classes),
            "Only in the table": _ids(match.only_in_table) or "none",
            "Only in the store": _ids(match.only_in_store) or "none",
            "No tiles": _ids(match.without_tiles),
            "Slides left out": _ids(match.slides_left_out),
            "Share a slide": _ids([" = ".join(group) for group in match.copies]),
        }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, text in rows.items():
        if text:
            grid.add_row(Text(name), Text(text))
    console.print(grid)
    for note in result.notes:
        console.print(Text.assemble(("Note: ", "yellow"), note))


def _counts(counts: Mapping[str, int]) -> str:
    shown = ", ".join(f"{name!r} {number:,}" for name, number in list(counts.items())[:_MAX_NAMES])
    return shown if len(counts) <= _MAX_NAMES else f"{shown} and {len(counts) - _MAX_NAMES:,} more"


def _ids(ids: Collection[str]) -> str:
    return f"{len(ids):,}: {some_of(ids, most=_MAX_NAMES)}" if ids else ""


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


def show_export(report: ExportReport, console: Console) -> None:
    written = f"{count(report.slides_done, 'slide')} ({count(report.tiles, 'tile')})"
    skipped = f"; {report.slides_skipped:,} were there already" if report.slides_skipped else ""
    console.print(f"Wrote {written} to {report.folder}{skipped}.", style="bold")
    console.print(f"Slides and patients: {report.table}")
    if report.no_tissue:
        console.print(f"Empty, and not in the table: {some_of(report.no_tissue)}.")
    show_reasons("Renamed to make a file name", report.renamed, console)


def show_listing(listing: Listing, console: Console) -> None:
    rows = (
        (
            s.name,
            f"{s.patients:,}",
            f"{s.slides:,}",
            f"{s.tiles:,}",
            s.recipe.width,
            _origin(s.recipe),
            len(s.tags),
        )
        for s in listing.sets
    )
    show_table(("features", "patients", "slides", "tiles", "width", "from", "tags"), rows, console)
    console.print(f"\n{count(len(listing.sets), 'feature set')} in {listing.store}")


def _origin(recipe: Recipe) -> str:
    if recipe.encoding is None or recipe.tiling is None:
        return "import"
    return f"{recipe.encoding.name}, {recipe.tiling.tile_px} px at {recipe.tiling.mpp:g} µm/px"


def show_status(status: Status, console: Console) -> None:
    for each in status.sets:
        # Plain lines, since Rich takes seconds to lay out a table of thousands.
        width = max((len(record.slide_id) for record in each.slides), default=0)
        for record in sorted(each.slides, key=lambda record: record.state != "done"):
            detail = count(record.tiles, "tile") if record.tiles else record.reason
            line = f"{record.slide_id:{width}}  {record.state:9}  {record.patient_id}  {detail}"
            print(line.rstrip(), file=console.file)
        counts = ", ".join(f"{number:,} {state}" for state, number in each.counts.items())
        console.print(f"{each.name}: {counts}", style="bold")


def show_report(result: QualityReport, console: Console) -> None:
    show_reasons("Outliers", {s: "; ".join(why) for s, why in result.outliers.items()}, console)
    console.print(f"Wrote {result.report}.", style="bold")


def show_verification(report: VerifyReport, console: Console) -> None:
    read = f"{count(report.tiles, 'tile')} of {count(report.slides, 'slide')}"
    console.print(f"Read {read}: {count(len(report.failures), 'fault')}.", style="bold")
    show_failures(
        "Delete these with `store delete --slide`, and embed again", report.failures, console
    )


def show_tags(result: Tags, console: Console) -> None:
    rows = ((tag.features, tag.name, tag.version) for tag in result.tags)
    show_table(("features", "tag", "version"), rows, console)


def show_cleaned(cleaned: Cleaned, console: Console) -> None:
    console.print(f"Freed {decimal(cleaned.bytes_freed)}.", style="bold")
    if cleaned.tags_kept:
        console.print(f"Kept all that these tags hold: {some_of(cleaned.tags_kept)}.")


def show_reassigned(result: Reassigned, console: Console) -> None:
    for name, slides in result.slides.items():
        console.print(f"In {name}, patient {result.patient!r} now has {some_of(slides)}.")


def show_deleted(deleted: Deleted, console: Console) -> None:
    for name, slides in deleted.slides.items():
        verb = "Purged" if deleted.purged else "Deleted"
        console.print(f"{verb} {count(len(slides), 'slide')} from {name}.", style="bold")
    if not deleted.purged:
        console.print("Earlier versions still hold them; --purge erases those too.")
    if deleted.tags_removed:
        console.print(f"Removed the tags that held them: {', '.join(deleted.tags_removed)}")
    if deleted.files_rewritten or deleted.files_removed:
        console.print(
            f"Rewrote {count(len(deleted.files_rewritten), 'file')} of MLflow, and removed "
            f"{count(len(deleted.files_removed), 'file')} of reports, heatmaps and jobs."
        )
    if deleted.beyond_reach:
        console.print("Beyond the reach of a purge:", style="bold")
        for remnant in deleted.beyond_reach:
            console.print(f"  {remnant.what}{':' if remnant.where else ''}")
            for place in remnant.where[:MAX_LISTED]:
                console.print(f"    {place}")
            if remnant.where[MAX_LISTED:]:
                console.print(
                    f"    and {len(remnant.where) - MAX_LISTED:,} more, which --json lists"
                )
    elif deleted.models:
        console.print(f"These models learned from them: {', '.join(deleted.models)}")


def show_matches(result: Matches, console: Console) -> None:
    rows = (
        (f"{m.similarity:.3f}", m.patient_id, m.slide_id, m.file or f"{m.x}, {m.y}")
        for m in result.matches
    )
    show_table(("similarity", "patient", "slide", "tile"), rows, console)
