"""A page that says what a model is, how well it did, and where it stops. It names no patient."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from eigenslide.store.recipe import Recipe
from eigenslide.training.evaluation.scores import Scores, shown
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.tasks.base import Task
from eigenslide.training.tuning.results import SearchSummary

CARD_FILE = "MODEL_CARD.md"


def model_card(model: TrainedModel, summary: SearchSummary) -> str:
    spec, lineage = model.spec, model.spec.lineage
    groups = {"Expected on new patients": summary.cv, "Test split": summary.test}
    scores = {title: each for title, each in groups.items() if each}
    what = {
        **model.task.facts(spec.target),
        "Trained on": summary.trained_on,
        "Input": input_of(model.recipe),
        "Aggregator": f"{summary.winner.label}, the mean of {spec.members} fold models",
        "Prior": summary.winner.prior,
        "Covariates": ", ".join(covariate.name for covariate in model.covariates) or None,
        "Threshold": None if model.threshold is None else f"{model.threshold:.3f}",
        "Fewest tiles for a score": spec.least_tiles,
    }
    origin = {
        "Feature set": f"{lineage.features} at tag {lineage.store_tag}",
        "Recipe": model.recipe.fingerprint(),
        "Labels, SHA-256": lineage.labels_sha256,
        "Folds, SHA-256": lineage.folds_sha256,
        "Code": f"eigenslide {lineage.code_version}",
    }
    sections = [
        f"# {_text(spec.name)}",
        "For research use only. The figures hold for patients, scanners and stains like those in "
        "training; evaluate the model on your own cohort before you rely on it.",
        _facts(what),
        "## Performance",
        "Intervals are 95%, from a bootstrap over patients.",
        _performance(model.task, scores),
        "## Lineage",
        _facts(origin),
    ]
    return "\n\n".join(sections) + "\n"


def input_of(recipe: Recipe) -> str:
    if recipe.tiling is None or recipe.encoding is None:
        return f"imported {recipe.holds}, {recipe.width:,} for each tile"
    tiling, encoder = recipe.tiling, PurePath(recipe.encoding.name).name
    stain = "" if tiling.stain == "none" else f", {tiling.stain.capitalize()}-normalised"
    return f"tiles of {tiling.tile_px} px at {tiling.mpp:g} µm/px{stain}, encoded by {encoder}"


def _performance(task: Task, scores: Mapping[str, Scores]) -> str:
    columns = scores.values()
    rows: list[Sequence[object]] = [
        ["Method", *(each.method for each in columns)],
        ["Patients", *(each.patients for each in columns)],
        ["Bag sizes matched", *("yes" if each.bag_sizes_matched else "no" for each in columns)],
        *(
            [metric.title, *(each.shown(name) for each in columns)]
            for name, metric in task.metrics.items()
        ),
    ]
    main, parts = task.main_metric(), [each.parts() for each in columns]
    for part in ("Covariates alone", "Image alone"):
        if all(part in each for each in parts):
            rows.append(
                [
                    f"{task.main_title()}, {part.lower()}",
                    *(each[part].shown(main) for each in parts),
                ]
            )
    if all(gains := [each.gain for each in columns]):
        rows.append(["Gain from the image", *(gain.shown_as_difference for gain in gains if gain)])
    for name in ("bag_size", "hospital", "prior"):
        values = [getattr(each.shortcuts, name) for each in columns]
        if any(value is not None for value in values):
            rows.append(
                [f"{task.main_title()} of {name.replace('_', ' ')} alone", *map(shown, values)]
            )
    lines = [_row(["", *scores]), "|---" * (1 + len(scores)) + "|", *map(_row, rows)]
    return "\n".join(lines)


def _facts(facts: Mapping[str, object]) -> str:
    return "\n".join(f"- {name}: {_text(v)}" for name, v in facts.items() if v is not None)


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(value: object) -> str:
    """Users' text, which Markdown must show and not obey."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(str(value).split()))
