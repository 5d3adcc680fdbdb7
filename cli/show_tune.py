"""The results of `tune` and `evaluate`, for a terminal."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eigenslide.training.evaluation.scores import TITLES, Scores, shown
from eigenslide.training.results import Evaluation, TuneReport

MOST_ROWS = 8


def show_tune(result: TuneReport, console: Console) -> None:
    winner = result.winner
    leaderboard = _table("Configuration", "Selection AUROC (optimistic)", "")
    for place, trial in enumerate(result.leaderboard):
        won = (trial.aggregator, trial.settings) == (winner.aggregator, winner.settings)
        if won or place < MOST_ROWS:
            score = (
                shown(trial.selection_auroc, digits=3) if trial.state == "complete" else trial.state
            )
            leaderboard.add_row(Text(trial.label), score, "winner" if won else "")
    console.print(leaderboard)
    console.print(
        f"{len(result.leaderboard):,} configurations; {result.fits_run:,} fits run and "
        f"{result.fits_reused:,} reused. The simplest within noise of the best wins."
    )
    _show_scores("Expected on new patients", result.cv, console)
    if result.test:
        _show_scores("Test split", result.test, console)
    console.print()
    console.print(Text.assemble(("Winner: ", "bold"), winner.label))
    if winner.prior:
        console.print(Text(f"Prior: {winner.prior}"))
    _show_threshold(result.classes, winner.threshold, console)
    console.print(Text(f"Registered {result.model_uri} as models:/{result.model}@{result.alias}"))
    if not result.cv.beats_chance:
        console.print(
            Text(
                "Its interval includes chance, so it won't become champion without "
                f"`models promote --force {result.model_uri}`."
            )
        )
    if result.report:
        console.print(f"Report: {result.report}")


def show_evaluation(result: Evaluation, console: Console) -> None:
    version = f" version {result.version}" if result.version else ""
    _show_scores(f"Model {result.model}{version}", result, console)
    _show_threshold(result.classes, result.threshold, console)
    if result.hospitals:
        table = _table("Hospital", "Patients", "AUROC", "Sensitivity", "Specificity")
        largest = sorted(result.hospitals.items(), key=lambda item: -item[1].patients)[:MOST_ROWS]
        for name, metrics in largest:
            cells = [metrics.shown(metric) for metric in ("auroc", "sensitivity", "specificity")]
            table.add_row(Text(name), f"{metrics.patients:,}", *cells)
        console.print()
        console.print(table)
        if more := len(result.hospitals) - len(largest):
            console.print(f"--json has {more:,} smaller hospitals.")


def _show_scores(title: str, scores: Scores, console: Console) -> None:
    matched = ", bag sizes matched" if scores.bag_sizes_matched else ""
    console.print()
    console.print(
        Text.assemble((title, "bold"), f" ({scores.method}; {scores.patients:,} patients{matched})")
    )
    offered = {
        "With the prior" if scores.without_prior else "Score": scores,
        "Image alone": scores.without_prior,
        "Whole bags": scores.all_tiles,
    }
    columns = {header: metrics for header, metrics in offered.items() if metrics}
    table = _table("95% intervals", *columns)
    for metric, name in TITLES.items():
        table.add_row(name, *(metrics.shown(metric) for metrics in columns.values()))
    console.print(table)
    alone = [f"{n.replace('_', ' ')} {shown(v)}" for n, v in scores.shortcuts if v is not None]
    if alone:
        console.print(f"AUROC without looking at the tissue: {', '.join(alone)}")


def _show_threshold(classes: Mapping[str, int], threshold: float | None, console: Console) -> None:
    if threshold is not None:
        console.print(Text(f"Calls {list(classes)[1]} at a probability of {threshold:.3g} or more"))


def _table(*headers: str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
