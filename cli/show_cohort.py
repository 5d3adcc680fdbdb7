"""The `cohort` command's output."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from eigenslide.store.errors import some_of

if TYPE_CHECKING:
    from eigenslide.training.describe_cohort import CohortReport

_MOST = 10


def show_cohort(result: "CohortReport", console: Console) -> None:
    rows = {
        "Table": repr(result.table),
        "Id column": repr(result.id_column),
        "Patients": f"{result.patients:,} with a label in {result.target!r}",
        "Classes": _counts(result.classes),
        "Positive": repr(result.positive) if result.positive else "",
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
            grid.add_row(name, Text(text))
    console.print(grid)
    for note in result.notes:
        console.print(Text.assemble(("Note: ", "yellow"), note))


def _counts(counts: Mapping[str, int]) -> str:
    shown = ", ".join(f"{name!r} {count:,}" for name, count in list(counts.items())[:_MOST])
    return shown if len(counts) <= _MOST else f"{shown} and {len(counts) - _MOST:,} more"


def _ids(ids: Collection[str]) -> str:
    return f"{len(ids):,}: {some_of(ids, most=_MOST)}" if ids else ""
