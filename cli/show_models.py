"""The displays for the `models` verbs."""

from rich.console import Console

from eigenslide.cli.phrases import count, show_table
from eigenslide.training.evaluation.scores import shown
from eigenslide.training.versions.exporting import Exported
from eigenslide.training.versions.listing import Estimate, Versions
from eigenslide.training.versions.promotion import Promotion

_HASH_SHOWN = 6


def show_versions(result: Versions, console: Console) -> None:
    headers = ("version", "winner", "expected AUROC", "test AUROC", "features", "labels", "created")
    rows = (
        (
            " ".join([f"{each.model}/{each.version}", *(f"@{name}" for name in each.aliases)]),
            each.winner,
            _estimate(each.cv.get("auroc")),
            _estimate(each.test.get("auroc")),
            f"{each.lineage['features']} @{each.lineage['store_tag']}",
            each.lineage["labels_sha256"][:_HASH_SHOWN],
            f"{each.created:%Y-%m-%d}",
        )
        for each in result.versions
    )
    show_table(headers, rows, console)


def show_promotion(result: Promotion, console: Console) -> None:
    if contest := result.contest:
        console.print(
            f"On {count(contest.patients, 'held-out patient')}, {contest.metric} is "
            f"{contest.challenger:.3f} against the champion's {contest.champion:.3f}."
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
    return shown(estimate.value, estimate.interval) if estimate else ""
