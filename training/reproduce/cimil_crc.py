"""CIMIL-CRC's five models (Hezi et al., 2024), from the tiles and the tumours' sides."""

from dataclasses import replace
from typing import Any

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import absolute
from eigenslide.core.settings import WorkspaceSettings, validated, values_of, verb
from eigenslide.core.tables import read_table
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.training.evaluation.predictions import compare_folds
from eigenslide.training.finetuning.finetune import finetune
from eigenslide.training.finetuning.job import PRESETS, FinetuneConfig, config_of
from eigenslide.training.finetuning.settings import BackboneTrainingSettings, FinetuneSettings
from eigenslide.training.reproduce.protocol import (
    METRICS,
    PAPER_PATIENTS,
    SIDE_PRIOR,
    Cell,
    Reproduction,
    ResultTable,
    by_fold_model,
    cimil_from_scores,
    score_tables,
)
from eigenslide.training.reproduce.settings import CimilCrcSettings
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.base import Task
from eigenslide.training.tasks.predictions import Predictions
from eigenslide.training.tune import search_and_register
from eigenslide.training.tuning.results import TuneReport

PAPER = "CIMIL-CRC (Hezi et al., 2024)"
PRESET = "cimil-crc"
PUBLISHED: dict[str, tuple[float | None, ...]] = {
    "Baseline": (0.79, 0.64, 0.63, 0.52, 0.82),
    "CI-Baseline": (0.88, 0.80, 0.72, 0.63, 0.88),
    "CI-CRC": (None, None, 0.71, 0.40, 0.70),
    "MIL-CRC": (0.86, 0.80, 0.75, 0.67, 0.87),
    "CIMIL-CRC": (0.92, 0.86, 0.80, 0.73, 0.89),
}
"""The paper's Table 1, in the order of `METRICS`."""
COMPARED = (("MIL-CRC", "Baseline"), ("CIMIL-CRC", "CI-Baseline"))

_MIL = {"aggregator": "cimil", "set": {"eigenvectors": 90, "smoothing": 0.01}}
MODELS: dict[str, dict[str, Any]] = {
    "Baseline": {"aggregator": "averaging"},
    "CI-Baseline": {"aggregator": "averaging", **SIDE_PRIOR},
    "CI-CRC": {"aggregator": "constant", "threshold": 0.5, **SIDE_PRIOR},
    "MIL-CRC": _MIL,
    "CIMIL-CRC": _MIL | SIDE_PRIOR,
}
"""Each model's options for `tune`. Those with `cimil` read features, the others probabilities."""


@verb(CimilCrcSettings)
def reproduce_cimil_crc(settings: CimilCrcSettings) -> Reproduction:
    """Fine-tune, fit and register the five models, and judge each fold's as the paper does."""
    labels = settings.labels or f"{absolute(settings.data)}/patients.csv"
    table = read_table(labels, wanted=["msi"])
    if not table.find("side"):
        raise InputError(f"{labels} has no column 'side'; add each tumour's side or anatomic site")
    if score_tables(settings.data):
        tables = [*cimil_from_scores(settings.data, labels, settings), _published_table()]
        note = "Tile scores hold no feature maps, so MIL-CRC and CIMIL-CRC can't be fitted."
        return Reproduction(paper=PAPER, tables=tables, notes=[note])

    cohort: dict[str, Any] = {
        "labels": labels,
        "target": "msi",
        "split_column": table.find("split"),
        "folds": settings.folds,
        "seed": settings.seed,
    }
    options = values_of(settings, BackboneTrainingSettings) | cohort | PAPER_PATIENTS
    options |= {"preset": PRESET, "encoder": settings.encoder or ()}
    config = config_of(FinetuneSettings(settings.data, **options))
    name = f"{PRESET}-{short_hash(absolute(settings.data), config, cohort, table.rows)[:8]}"
    reports, results = {}, {}
    with connected():
        tuned = finetune(settings.data, features=(name,), **options)
        for model, own in MODELS.items():
            given = own | cohort | PAPER_PATIENTS | values_of(settings, WorkspaceSettings)
            given["features"] = tuned.features[own["aggregator"] != "cimil"]
            given["model"] = f"{name}-{model.lower()}"
            reports[model], result = search_and_register(
                validated(TuneSettings, **given, search="grid", report=False)
            )
            results[model] = by_fold_model(result)
    notes = _notes(config, reports["CIMIL-CRC"])
    notes += [f"Left out {each.slide_id}: {each.reason}" for each in tuned.failures]
    task = result.spec.task
    tables = [
        _main_table(task, results, reports),
        _test_table(task, results),
        _registered_table(reports),
    ]
    return Reproduction(paper=PAPER, tables=tables, notes=notes)


def _published(model: str) -> dict[str, Cell]:
    return dict(zip(METRICS, PUBLISHED[model], strict=True))


def _published_table() -> ResultTable:
    rows = [{"model": model, **_published(model)} for model in PUBLISHED]
    return ResultTable(title="Published, with EfficientNet-B7", rows=rows)


def _main_table(
    task: Task, results: dict[str, Predictions], reports: dict[str, TuneReport]
) -> ResultTable:
    rows: list[dict[str, Cell]] = []
    for model, predictions in results.items():
        measured = task.measure(predictions, predictions.patients.by_fold())
        ours = {shown: _mean(measured[key]) for shown, key in METRICS.items()}
        rows.append({"model": model, "source": "ours", **ours})
        rows.append({"model": model, "source": "published", **_published(model)})
    judges = "the test split" if reports["Baseline"].test else "its held-out patients"
    return ResultTable(title=f"Each fold's model on {judges}, averaged over the folds", rows=rows)


def _mean(values: Array) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _test_table(task: Task, results: dict[str, Predictions]) -> ResultTable:
    rows: list[dict[str, Cell]] = []
    for better, worse in COMPARED:
        a, b = results[better], results[worse]
        row: dict[str, Cell] = {"model": better, "against": worse}
        for shown in ("AUROC", "AUPRC"):
            row[f"paired t-test, {shown}"] = compare_folds(task, a, b, METRICS[shown]).p_value
        folds = (task.compare(a.take(own), b.take(own)) for own in a.patients.by_fold() > 0)
        p_values = (test.p_value for tests in folds for test in tests if test.test == "McNemar")
        row["McNemar, largest of the folds"] = max(filter(None, p_values), default=None)
        rows.append(row)
    return ResultTable(title="p-values (published: t-tests < 0.01, McNemar < 0.03)", rows=rows)


def _registered_table(reports: dict[str, TuneReport]) -> ResultTable:
    rows: list[dict[str, Cell]] = [
        {"model": model, "cv AUROC": report.cv.auroc}
        | ({"test AUROC": report.test.auroc} if report.test else {})
        | {"registered as": report.model_uri}
        for model, report in reports.items()
    ]
    return ResultTable(title="The registered models, each the mean of its folds'", rows=rows)


def _notes(config: FinetuneConfig, report: TuneReport) -> list[str]:
    preset = vars(replace(PRESETS[PRESET], seed=config.seed))
    changed = {key: value for key, value in vars(config).items() if value != preset[key]}
    notes = [
        "The paper gives no thresholds. Ours give the best F1 on out-of-fold scores of other "
        "patients, but CI-CRC calls every tumour MSI that isn't left-sided."
    ]
    if changed:
        listed = (f"{k} {v[0] if isinstance(v, tuple) else v}" for k, v in changed.items())
        notes.append(f"Fine-tuning departs from the preset in {', '.join(listed)}.")
    if report.test is None:
        notes.append("The table has no test split, so our figures are not on the paper's patients.")
    if report.cv.bag_sizes_matched:
        notes.append(
            "Bag size predicts the label, so models learn from sub-bags of matched sizes, and are "
            "judged on such where it does so too. The paper keeps whole bags."
        )
    return notes
