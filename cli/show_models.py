"""The displays for the `models` verbs."""

from rich.console import Console

from eigenslide.cli.phrases import count, show_table
from eigenslide.training.evaluation.scores import shown
from eigenslide.training.versions.exporting import Exported
from eigenslide.training.versions.listing import Estimate, Versions
from eigenslide.training.versions.promotion import Promotion


def show_versions(result: Versions, console: Console) -> None:
    headers = ("version", "winner", "expected AUROC", "test AUROC", "learned from")
    rows = (
        (
            "\n".join([f"{each.model}/{each.version}", *(f"@{name}" for name in each.aliases)]),
            each.winner,
            _estimate(each.cv.get("auroc")),
            _estimate(each.test.get("auroc")),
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
