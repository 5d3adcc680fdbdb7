"""What the reproductions share: their results, the papers' split, and judging each fold alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import short_hash
from eigenslide.core.settings import Frozen, Workspace, WorkspaceSettings, values_of
from eigenslide.core.tables import TABLE_SUFFIXES, read_table
from eigenslide.store.exchange.importing import import_features
from eigenslide.training.evaluation.scores import Metrics, Scores
from eigenslide.training.evaluation.shortcuts import draw_count
from eigenslide.training.model.held_out import SIZE_TEST_LEVEL
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.registry.models import load_model
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.metrics import Calls, Patients, measure
from eigenslide.training.tune import tune
from eigenslide.training.tuning.fits import Ledger, ledger_folder
from eigenslide.training.tuning.results import TuneReport
from eigenslide.training.tuning.spec import Problem, pose
from eigenslide.training.tuning.strategies import outstanding

Cell = str | float | None

SIDE_PRIOR = {"side_column": "side", "prior": "factors", "beta": 1}
PAPER_PATIENTS: dict[str, Any] = {"hospital_folds": False, "slide_type": "all"}
"""The papers draw their folds at random, and use every slide."""


class ResultTable(Frozen):
    title: str
    rows: list[dict[str, Cell]]
    """Each maps the column names, in order, to its cells."""


class Reproduction(Frozen):
    paper: str
    tables: list[ResultTable]
    notes: list[str]
    """Where this run departs from the paper, and what it can't show."""


class FoldResult(NamedTuple):
    metrics: dict[str, float]
    correct: Array
    """Whether each patient is called rightly, on its first sub-bag if sizes were matched."""


def judge_folds(settings: TuneSettings, model_uri: str, workspace: Workspace) -> list[FoldResult]:
    """After `tune` of one configuration: on the test split, or without one on each fold."""
    problem = pose(settings)
    judged = (
        _on_test(problem, load_model(model_uri, workspace))
        if len(problem.test)
        else _on_folds(problem, Ledger(problem.job, ledger_folder(problem.job, workspace)))
    )
    return [
        FoldResult(
            {k: v.item() for k, v in measure(calls, patients, np.ones((1, len(patients)))).items()},
            calls.predictions[:, 0] == patients.labels,
        )
        for calls, patients in judged
    ]


def _on_folds(problem: Problem, ledger: Ledger) -> Iterator[tuple[Calls, Patients]]:
    """A fold has no say in its own calibration and threshold."""
    outstanding(problem.plan, ledger)
    own, patients = ledger.out_of_fold(0), problem.seen.patients(problem.job.folds)
    for fold in range(problem.job.n_folds):
        held_out = patients.folds == fold
        decision, judges = problem.rule.fit(own, patients, ~held_out), patients.take(held_out)
        yield decision.apply(own[held_out], judges)[0], judges


def _on_test(problem: Problem, model: TrainedModel) -> Iterator[tuple[Calls, Patients]]:
    test, job = problem.test, problem.job
    matched = test.size_predicts_label(level=SIZE_TEST_LEVEL)
    sources = test.sources(matched_within=[np.ones(len(test), bool)] * matched, seed=job.seed)
    own = np.empty((len(test), draw_count(len(test)) if matched else 1, job.n_folds, job.n_classes))
    for row, source in enumerate(sources):
        bags = source.bags(job.features.bag_of_slides(source.slide_ids).features)
        own[row] = [model.fold_probabilities(bag) for bag in bags]
    for fold in range(job.n_folds):
        yield model.spec.decision.apply(own[:, :, fold], test.patients())[0], test.patients()


def score_tables(folder: str) -> dict[str, str]:
    """The folder's tables that have a `probability` column, by their files' stems."""
    files = sorted(Path(folder).expanduser().glob("[!.]*"))
    tables = (file for file in files if file.name.lower().endswith(TABLE_SUFFIXES))
    return {file.stem: str(file) for file in tables if read_table(str(file)).find("probability")}


@dataclass(frozen=True)
class Protocol:
    """The papers' fixed split of patients and their threshold of 0.5."""

    labels: str
    where: WorkspaceSettings

    def imported(self, network: str, table: str) -> str:
        """The feature set of a table. Its name keeps two cohorts' tables of one name apart."""
        stem = re.sub(r"[^A-Za-z0-9]+", "-", network)
        name = f"scores-{stem}-{short_hash(Path(table).resolve())[:6]}"
        report = import_features(table, features=name, **values_of(self.where, WorkspaceSettings))
        if report.failures:
            raise InputError(f"{table}: {report.failures[0].slide_id}: {report.failures[0].reason}")
        return name

    def tuned(self, features: str, aggregator: str, name: str, **options: Any) -> TuneReport:
        return tune(
            features=features,
            labels=self.labels,
            target="msi",
            split_column="split",
            aggregator=(aggregator,),
            threshold=0.5,
            bag_size="keep",
            report=False,
            model=f"{features}-{name}",
            **PAPER_PATIENTS,
            **options,
            **values_of(self.where, WorkspaceSettings),
        )

    @property
    def has_sides(self) -> bool:
        return read_table(self.labels, wanted=["msi"]).find("side") is not None


def on_test(report: TuneReport) -> Scores:
    if report.test is None:
        raise InputError("the table's split column names no test patients; the paper's split has")
    return report.test


def cimil_from_scores(folder: str, labels: str, settings: WorkspaceSettings) -> list[ResultTable]:
    """The three of CIMIL-CRC's five models that need no feature maps."""
    protocol = Protocol(labels, settings)
    sets = {name: protocol.imported(name, table) for name, table in score_tables(folder).items()}
    return [prior_table(protocol, sets)]


def prior_table(protocol: Protocol, sets: dict[str, str]) -> ResultTable:
    rows = []
    for network, features in sets.items():
        test = on_test(protocol.tuned(features, "averaging", "averaging-prior", **SIDE_PRIOR))
        rows.append(_row(network, "Baseline (averaging)", test.without_prior))
        rows.append(_row(network, "CI-Baseline (with the prior)", test))
    alone = protocol.tuned(next(iter(sets.values())), "constant", "side-alone", **SIDE_PRIOR)
    rows.append(_row("none", "CI-CRC (side alone)", on_test(alone)))
    return ResultTable(title="The side prior, on the test split (Hezi et al.)", rows=rows)


def _row(network: str, model: str, metrics: Metrics | None) -> dict[str, Cell]:
    names = {
        "AUROC": "auroc",
        "AUPRC": "auprc",
        "F1": "f1",
        "kappa": "kappa",
        "accuracy": "accuracy",
    }
    return {"network": network, "model": model} | {k: getattr(metrics, v) for k, v in names.items()}
