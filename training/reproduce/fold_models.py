"""Judging each fold's model on its own, where `tune` judges their mean."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eigenslide.store.workspace import Workspace
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.evaluation.bag_size import draw_count
from eigenslide.training.evaluation.metrics import Calls, Patients, measure
from eigenslide.training.held_out import SIZE_TEST_LEVEL
from eigenslide.training.model import TrainedModel
from eigenslide.training.problem import Problem, pose
from eigenslide.training.registry import load_model
from eigenslide.training.search.ledger import Ledger, ledger_folder
from eigenslide.training.search.plans import outstanding
from eigenslide.training.settings import TuneSettings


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
