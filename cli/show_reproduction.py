"""The display for `reproduce`."""

from rich.console import Console

from eigenslide.cli.phrases import show_table
from eigenslide.training.reproduce.results import Reproduction, ResultTable


def show_reproduction(reproduction: Reproduction, console: Console) -> None:
    console.print(reproduction.paper, style="bold")
    for table in reproduction.tables:
        show_result_table(table, console)
    console.print()
    for note in reproduction.notes:
        console.print(note)


def show_result_table(table: ResultTable, console: Console) -> None:
    console.print(f"\n{table.title}", style="bold")
    columns = list(dict.fromkeys(column for row in table.rows for column in row))
    cells = ([row.get(column) for column in columns] for row in table.rows)
    show_table(
        columns,
        ([f"{c:.4f}" if isinstance(c, float) else c for c in row] for row in cells),
        console,
    )
