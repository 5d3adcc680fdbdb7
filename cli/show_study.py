"""Displays for `init`, `check`, `run` and `demo`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal

from eigenslide.cli.phrases import count, duration, show_failures, show_reasons
from eigenslide.store.errors import some_of
from eigenslide.store.settings import WorkspaceSettings

if TYPE_CHECKING:
    from eigenslide.training.study.check import CheckReport
    from eigenslide.training.study.demo import DemoReport
    from eigenslide.training.study.run import StudyReport
    from eigenslide.training.study.starter import Starter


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
        console.print(f"{count(labels.patients, 'patient')} with slides and a label: {classes}.")
        if labels.without_slides:
            console.print(f"Labelled, without slides: {some_of(labels.without_slides)}.")
        if labels.without_label:
            console.print(f"With slides, without a label: {some_of(labels.without_label)}.")


def show_run(report: StudyReport, console: Console) -> None:
    from eigenslide.cli.show_embed import show_embed
    from eigenslide.cli.show_tune import show_tune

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
