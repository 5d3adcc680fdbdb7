"""Displays for `finetune` and `probe`."""

from rich.console import Console

from eigenslide.cli.phrases import show_table
from eigenslide.cli.show_embed import show_embed, show_ingest
from eigenslide.training.finetuning.finetune import FinetuneReport
from eigenslide.training.finetuning.probe import ProbeReport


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
