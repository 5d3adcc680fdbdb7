"""The display for `predict`."""

from rich.console import Console

from eigenslide.cli.phrases import MOST_LISTED, count, show_failures, show_reasons, show_table
from eigenslide.serving.predict import PredictReport
from eigenslide.store.errors import some_of


def show_predictions(report: PredictReport, console: Console) -> None:
    shown = report.predictions[:MOST_LISTED] if report.out else report.predictions
    show_table(
        ("patient", "prediction", "probability", "from the image alone", "tiles"),
        (
            (
                p.patient_id,
                p.prediction,
                f"{p.probability:.3f}",
                f"{p.image_probability:.3f}",
                p.tiles,
            )
            for p in shown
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
