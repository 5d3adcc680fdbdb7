"""The display for `compare`."""

from rich.console import Console

from eigenslide.cli.phrases import count, show_table
from eigenslide.training.compare import Comparison


def show_comparison(result: Comparison, console: Console) -> None:
    console.print(f"{count(result.patients, 'patient')}, {result.scored_on}", style="bold")
    rows = (
        (
            t.measure,
            *("undefined" if v is None else f"{v:.3g}" for v in (t.first, t.second, t.p_value)),
            t.test,
        )
        for t in result.tests
    )
    show_table(("", result.first, result.second, "p", "test"), rows, console)
    for note in result.notes:
        console.print(f"Note: {note}.")
