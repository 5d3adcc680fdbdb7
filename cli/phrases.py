"""Pieces that several displays share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eigenslide.store.records import Failure

MOST_LISTED = 20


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
    for name, reason in islice(reasons.items(), MOST_LISTED):
        console.print(f"  {name}: {reason}")
    if len(reasons) > MOST_LISTED:
        console.print(f"  and {len(reasons) - MOST_LISTED:,} more, which --json lists")


def show_failures(title: str, failures: Sequence[Failure], console: Console) -> None:
    show_reasons(title, {failure.slide_id: failure.reason for failure in failures}, console)
