"""What every reproduction returns."""

from eigenslide.store.recipe import Frozen

Cell = str | float | None


class ResultTable(Frozen):
    title: str
    rows: list[dict[str, Cell]]
    """Each maps the column names, in order, to its cells."""


class Reproduction(Frozen):
    paper: str
    tables: list[ResultTable]
    notes: list[str]
    """Where this run departs from the paper, and what it can't show."""
