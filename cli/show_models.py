"""How the commands that train and use models show their results."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from eigenslide.cli.show_data import (
    MAX_LISTED,
    count,
    duration,
    show_embed,
    show_failures,
    show_ingest,
    show_reasons,
    show_table,
)
from eigenslide.core.errors import some_of
from eigenslide.core.settings import WorkspaceSettings
from eigenslide.training.evaluation.scores import Scores, shown
from eigenslide.training.tasks.registry import task_class

if TYPE_CHECKING:
    from eigenslide.serving.heatmaps import Heatmaps
    from eigenslide.serving.predict import PredictReport
    from eigenslide.serving.serve import Served
    from eigenslide.training.compare import Comparison
    from eigenslide.training.evaluation.scores import Estimate
    from eigenslide.training.finetuning.finetune import FinetuneReport
    from eigenslide.training.finetuning.probe import ProbeReport
    from eigenslide.training.registry.promotion import Promotion
    from eigenslide.training.registry.versions import Exported, Versions
    from eigenslide.training.reproduce.protocol import Reproduction, ResultTable
    from eigenslide.training.screening.screen import Screen
    from eigenslide.training.study.demo import DemoReport
    from eigenslide.training.study.run import CheckReport, StudyReport
    from eigenslide.training.study.starter import Starter
    from eigenslide.training.tuning.results import Evaluation, TuneReport

MAX_ROWS = 8


def show_tune(result: TuneReport, console: Console) -> None:
    winner = result.winner
    leaderboard = _table(
        "Configuration", f"Selection {task_class(result.task).main_title()} (optimistic)", ""
    )
    for place, row in enumerate(result.leaderboard):
        won = row.configuration == winner.configuration
        if won or place < MAX_ROWS:
            score = shown(row.selection_score, digits=3) if row.state == "complete" else row.state
            leaderboard.add_row(Text(row.label), score, "winner" if won else "")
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
        task = task_class(result.task)
        names = task.main_metric(), *task.hospital_metrics
        table = _table("Hospital", "Patients", *(task.metrics[name].title for name in names))
        largest = sorted(result.hospitals.items(), key=lambda item: -item[1].patients)[:MAX_ROWS]
        for name, metrics in largest:
            cells = [metrics.shown(metric) for metric in names]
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
    columns = scores.parts() | ({"Whole bags": scores.all_tiles} if scores.all_tiles else {})
    table = _table("95% intervals", *columns)
    task = task_class(scores.task)
    for name, metric in task.metrics.items():
        table.add_row(metric.title, *(metrics.shown(name) for metrics in columns.values()))
    console.print(table)
    if scores.gain:
        console.print(
            f"{task.main_title()} that the image adds to the covariates: "
            f"{scores.gain.shown_as_difference}"
        )
    alone = [f"{n.replace('_', ' ')} {shown(v)}" for n, v in scores.shortcuts if v is not None]
    if alone:
        console.print(f"{task.main_title()} without looking at the tissue: {', '.join(alone)}")


def _show_threshold(classes: Mapping[str, int], threshold: float | None, console: Console) -> None:
    if threshold is not None:
        console.print(Text(f"Calls {list(classes)[1]} at a probability of {threshold:.3g} or more"))


def _table(*headers: str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def show_screen(result: Screen, console: Console) -> None:
    rows = (
        (t.target, t.patients, task_class(t.task).main_title(), t.shown, f"{t.p:.2g}", f"{t.q:.2g}")
        for t in result.targets[:MAX_LISTED]
    )
    show_table(("target", "patients", "metric", "score", "p", "q"), rows, console)
    console.print(
        f"\nThe tissue predicts {len(result.discoveries):,} of "
        f"{count(len(result.targets), 'target')}, "
        f"at a false discovery rate of {100 * result.fdr:g}% ({result.method}).",
        style="bold",
    )
    show_reasons("Skipped", result.skipped, console)
    for what, file in {"All results": result.out, "Report": result.report}.items():
        if file:
            console.print(f"{what}: {file}")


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


def show_versions(result: Versions, console: Console) -> None:
    metric = " or ".join(
        dict.fromkeys(task_class(each.task).main_title() for each in result.versions)
    )
    headers = ("version", "winner", f"expected {metric}", f"test {metric}", "learned from")
    rows = (
        (
            "\n".join([f"{each.model}/{each.version}", *(f"@{name}" for name in each.aliases)]),
            each.winner,
            _estimate(each.cv.get(task_class(each.task).main_metric())),
            _estimate(each.test.get(task_class(each.task).main_metric())),
            "{features} @{store_tag}\nlabels {labels_sha256:.6}".format_map(each.lineage),
        )
        for each in result.versions
    )
    show_table(headers, rows, console)


def show_promotion(result: Promotion, console: Console) -> None:
    if contest := result.contest:
        console.print(
            f"On {count(contest.patients, 'held-out patient')}, {contest.metric} is "
            f"{contest.challenger:.3f} against the champion's {contest.champion:.3f}, "
            f"a difference of {contest.shown_difference}."
        )
    replaced = f", in place of version {result.previous}" if result.previous else ""
    console.print(
        f"models:/{result.model}@champion is version {result.champion}{replaced}.", style="bold"
    )


def show_exported(result: Exported, console: Console) -> None:
    console.print(
        f"Wrote {result.model} version {result.version} to {result.folder} "
        f"({result.size_bytes / 1e6:,.1f} MB), {'with' if result.with_encoder else 'without'} "
        "its encoder."
    )


def _estimate(estimate: Estimate | None) -> str:
    return shown(estimate.value, estimate.interval).replace(" ", "\n") if estimate else ""


def show_predictions(report: PredictReport, console: Console) -> None:
    listed = report.predictions[:MAX_LISTED] if report.out else report.predictions
    fields = [*task_class(report.task).answer_fields, "tiles"]
    show_table(
        ("patient", *(name.replace("_", " ") for name in fields)),
        (
            (
                p.patient_id,
                *(f"{v:.3f}" if isinstance(v, float) else v for v in map(dict(p).get, fields)),
            )
            for p in listed
        ),
        console,
    )
    version = f" version {report.version}" if report.version else ""
    threshold = "" if report.threshold is None else f" (threshold {report.threshold:.3f})"
    written = f" All scores are in {report.out}." if report.out else ""
    scored = count(len(report.predictions), "patient")
    console.print(
        f"\nScored {scored} with {report.model}{version}{threshold}.{written}", style="bold"
    )
    if report.no_tissue:
        console.print(f"No tissue, so not scored: {some_of(report.no_tissue)}.")
    if report.too_little_tissue:
        console.print(
            f"Too little tissue, so not scored: {some_of(report.too_little_tissue)}. "
            "--least-tiles sets how much is needed."
        )
    if unlike := [p.patient_id for p in report.predictions if p.unlike_training]:
        console.print(f"Unlike the training slides, so treat with care: {some_of(unlike)}.")
    if known := [p.patient_id for p in report.predictions if p.trained_on]:
        console.print(
            f"The model trained on {count(len(known), 'patient')} of these, so their scores "
            f"flatter it: {some_of(known)}."
        )
    show_reasons("Left out (see --slide-type)", report.left_out, console)
    if report.incomplete:
        console.print(
            f"Not scored, because a slide of theirs failed: {some_of(report.incomplete)}. Repair "
            "it, or take it out of the source (for a feature set, with `store delete --slide`)."
        )
    show_failures("Failed", report.failures, console)


def show_served(result: Served, console: Console) -> None:
    console.print(f"Stopped serving at {result.url}.")


def show_heatmaps(result: Heatmaps, console: Console) -> None:
    console.print(f"Drew {count(len(result.heatmaps), 'slide')} in {result.folder}.", style="bold")
    console.print("Red is a patient's highest tile score and blue the lowest, whatever the call.")
    if unplaced := [each.slide_id for each in result.heatmaps if "png" not in each.files]:
        console.print(f"No overlay, as their tiles have no place on a slide: {some_of(unplaced)}.")


def show_finetune(report: FinetuneReport, console: Console) -> None:
    show_table(
        ("fold", "trained on", "set aside", "epoch kept", "balanced tile accuracy on those"),
        (
            (
                number,
                fold.training_patients,
                fold.validation_patients,
                fold.kept_epoch,
                f"{max(fold.accuracies):.3f}" if fold.accuracies else None,
            )
            for number, fold in enumerate(report.folds)
        ),
        console,
    )
    console.print()
    show_embed(report, console)
    console.print(f"Encoder: {report.encoder}")
    console.print("For an estimate on patients, run tune on either set with the same table.")


def show_probe(report: ProbeReport, console: Console) -> None:
    show_ingest(report, console)
    console.print(f"Run tune on them with the same table. It keeps to these {report.folds} folds.")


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


def show_init(starter: Starter, console: Console) -> None:
    study = shlex.quote(starter.study)
    console.print(f"Wrote {starter.study}. Edit it, then run `eigenslide check {study}`.")


def show_check(report: CheckReport, console: Console) -> None:
    slides = report.embed
    console.print(
        f"{count(slides.slides, 'slide')} of {count(slides.patients, 'patient')}; "
        f"{slides.slides_skipped:,} done already.",
        style="bold",
    )
    size = "" if slides.storage_bytes is None else f", {decimal(slides.storage_bytes)} of vectors"
    console.print(f"Left to embed: about {count(slides.tiles, 'tile')}{size}.")
    if slides.seconds:
        console.print(
            f"That takes about {duration(slides.seconds)} on this machine, which encodes "
            f"{slides.tiles_per_s:,.0f} tiles a second."
        )
    show_failures("Would fail", slides.failures, console)
    show_reasons("Not taken as slides", slides.ignored, console)
    if labels := report.tune:
        classes = ", ".join(f"{number:,} {name}" for name, number in labels.classes.items())
        console.print(
            f"{count(labels.patients, 'patient')} with slides and a "
            f"label{classes and ': '}{classes}."
        )
        if labels.without_slides:
            console.print(f"Labelled, without slides: {some_of(labels.without_slides)}.")
        if labels.without_label:
            console.print(f"With slides, without a label: {some_of(labels.without_label)}.")


def show_run(report: StudyReport, console: Console) -> None:
    from eigenslide.cli.show_data import show_embed

    show_embed(report.embed, console)
    if report.quality_report:
        console.print(f"Quality report: {report.quality_report}")
    console.print()
    show_tune(report.tune, console)


def show_demo(report: DemoReport, console: Console) -> None:
    show_run(report, console)
    elsewhere = report.workspace != WorkspaceSettings().workspace
    workspace = ["--workspace", report.workspace] if elsewhere else []
    model, slide = "models:/demo@champion", f"{report.folder}/slides/synthetic-00.svs"
    clinical = ["--clinical", f"{report.folder}/clinical.csv"] if report.tune.winner.prior else []
    commands = (
        ["predict", model, slide, *clinical, *workspace],
        ["heatmap", model, "--patient", "synthetic-00", *workspace],
        ["serve", model, *workspace],
        ["init"],
    )
    console.print("\nThe slides are synthetic, so these scores say nothing about real tissue.")
    console.print("Try next:", style="bold")
    for command in commands:
        console.print(f"  eigenslide {shlex.join(command)}")
