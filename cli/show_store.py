"""Displays for the `store` commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal

from eigenslide.cli.phrases import MOST_LISTED, count, show_failures, show_reasons, show_table
from eigenslide.store.errors import some_of

if TYPE_CHECKING:
    from eigenslide.pipelines.search_tiles import Matches
    from eigenslide.store.recipe import Recipe
    from eigenslide.store.upkeep.clean import Cleaned
    from eigenslide.store.upkeep.reassign import Reassigned
    from eigenslide.store.upkeep.status import Listing, Status
    from eigenslide.store.upkeep.verify import Verdict
    from eigenslide.training.erasure.deletion import Deleted
    from eigenslide.training.reports.cohort_report import CohortReport
    from eigenslide.training.store_tags import Tags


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


def show_report(result: CohortReport, console: Console) -> None:
    show_reasons("Outliers", {s: "; ".join(why) for s, why in result.outliers.items()}, console)
    console.print(f"Wrote {result.report}.", style="bold")


def show_verdict(verdict: Verdict, console: Console) -> None:
    read = f"{count(verdict.tiles, 'tile')} of {count(verdict.slides, 'slide')}"
    console.print(f"Read {read}: {count(len(verdict.failures), 'fault')}.", style="bold")
    show_failures(
        "Delete these with `store delete --slide`, and embed again", verdict.failures, console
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
            for place in remnant.where[:MOST_LISTED]:
                console.print(f"    {place}")
            if remnant.where[MOST_LISTED:]:
                console.print(
                    f"    and {len(remnant.where) - MOST_LISTED:,} more, which --json lists"
                )
    elif deleted.models:
        console.print(f"These models learned from them: {', '.join(deleted.models)}")


def show_matches(result: Matches, console: Console) -> None:
    rows = (
        (f"{m.similarity:.3f}", m.patient_id, m.slide_id, m.file or f"{m.x}, {m.y}")
        for m in result.matches
    )
    show_table(("similarity", "patient", "slide", "tile"), rows, console)
