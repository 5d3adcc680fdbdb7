"""What the reproductions share: their results, the papers' split, and judging each fold alone."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import short_hash
from eigenslide.core.settings import Frozen, WorkspaceSettings, values_of
from eigenslide.core.tables import TABLE_SUFFIXES, read_table
from eigenslide.store.exchange.importing import import_features
from eigenslide.training.evaluation.scores import Metrics, Scores
from eigenslide.training.tasks.predictions import Patients, Predictions
from eigenslide.training.tune import tune
from eigenslide.training.tuning.results import SearchResult, TuneReport

Cell = str | float | None

METRICS = {"AUROC": "auroc", "AUPRC": "auprc", "F1": "f1", "kappa": "kappa", "accuracy": "accuracy"}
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


def by_fold_model(result: SearchResult) -> Predictions:
    """What each fold's model says alone, where `tune` judges their mean, as one fold each.

    They predict the test split, or without one their own held-out patients.
    """
    spec, parts = result.spec, []
    scores, patients = result.candidates[result.model.spec.configuration], spec.validated
    for fold in range(spec.n_folds):
        if test := result.test:
            judges = replace(test.judged.patients, folds=np.full(len(test.judged), fold))
            parts.append(result.model.spec.decision.apply(test.fold_scores[:, :, fold], judges))
        else:
            # A fold has no say in its own calibration and threshold.
            own = patients.folds == fold
            decision = spec.task.fit_decision(spec.rule, scores, patients, ~own)
            parts.append(decision.apply(scores[own], patients.take(own)))
    columns = zip(
        *((p.patients.targets, p.patients.folds, p.scores, p.calls) for p in parts), strict=True
    )
    targets, folds, scores, calls = map(np.concatenate, columns)
    return Predictions(Patients.of(targets, folds=folds), scores, calls)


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
            features=(features,),
            labels=(self.labels,),
            target="msi",
            split_column="split",
            aggregator=(aggregator,),
            threshold=0.5,
            bag_size="keep",
            search="grid",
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
    return {"network": network, "model": model} | {
        k: getattr(metrics, v) for k, v in METRICS.items()
    }
