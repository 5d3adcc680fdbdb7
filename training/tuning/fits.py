"""Fitting one configuration without one fold, and keeping the result for any later search."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save
from threadpoolctl import threadpool_limits

from eigenslide.core.arrays import Array
from eigenslide.core.errors import EigenslideError, storage_errors
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import is_remote, list_files, read_file, write_file
from eigenslide.core.settings import Workspace
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.data.bags import Lazy, Summaries, code_key
from eigenslide.training.tuning.spec import SearchInput, SearchSpec

OUT_OF_FOLD = "out of fold"


@dataclass(frozen=True)
class Trial:
    configuration: Configuration
    fold: int


class TrialResult(NamedTuple):
    """A fit's weights and out-of-fold scores as safetensors, or why there are none."""

    content: bytes = b""
    failure: str = ""


class Fitter:
    """Runs trials on one thread, and keeps the summaries that they share."""

    def __init__(self, spec: SearchSpec, *, budget_bytes: float, device: str = "cpu") -> None:
        self._spec, self._device = spec, device
        self._summaries = {
            name: Summaries(each.features, budget_bytes=budget_bytes / len(spec.inputs))
            for name, each in spec.inputs.items()
        }

    def fit(self, trial: Trial) -> TrialResult:
        """A configuration that breaks is a result, so that the others go on."""
        spec, fold = self._spec, trial.fold
        aggregator = spec.aggregator(trial.configuration)
        name = trial.configuration.features
        summary = spec.inputs[name].summary_for(aggregator)

        def summaries_of(patient: int) -> Sequence[Array]:
            return self._summaries[name].of(summary, spec.inputs[name].bag(patient, fold))

        train, held_out = np.flatnonzero(spec.folds != fold), np.flatnonzero(spec.folds == fold)
        bags = Lazy(len(train), lambda row: summaries_of(train[row]))
        if spec.train.hospitals:
            aggregator.hospitals = np.array(spec.train.hospitals)[train]
        scores = np.empty((len(held_out), spec.draws, spec.task.n_scores))
        try:
            with threadpool_limits(1), storage_errors():
                aggregator.fit(
                    bags, spec.train.targets[train], seed=spec.seed + fold, device=self._device
                )
                for row, patient in enumerate(held_out.tolist()):
                    scores[row] = aggregator.predict(summaries_of(patient))
            if not spec.task.are_scores(scores):
                return TrialResult(failure="its scores are NaN, or out of range")
            return TrialResult(save({**aggregator.state(), OUT_OF_FOLD: scores}))
        except (EigenslideError, OSError):
            raise
        except Exception as error:
            return TrialResult(failure=f"{type(error).__name__}: {error}")


class FitCache:
    """A search's finished trials, each in a file that is named for all that determines it."""

    def __init__(self, spec: SearchSpec, workspace: Workspace) -> None:
        """The files lie beside features on S3, so that a driver on any machine can resume."""
        self.spec = spec
        self.scores: dict[Trial, float] = {}
        """Each settled trial's main metric on its fold. NaN if that is undefined, or it failed."""
        self.failures: dict[Configuration, str] = {}
        self.fitted = 0
        self._folders = {}
        for name, each in spec.inputs.items():
            uri = each.features.search_uri
            parent = uri if is_remote(uri) else workspace.folder("search")
            self._folders[name] = f"{parent}/{_data_key(spec, each)}"
        self._saved = {
            f"{folder}/{file.base_name}"
            for folder in self._folders.values()
            for file in list_files(folder)
        }
        self._code_key = cache(code_key)
        self._out_of_fold: dict[Trial, Array] = {}

    def load(self, trial: Trial) -> bool:
        """Settle a trial from an earlier run's file, if there is a whole one."""
        if self._saved and self._file(trial) in self._saved:
            with suppress(SafetensorError):
                self._settle(trial, self._read(trial)[OUT_OF_FOLD])
        return trial in self.scores

    def record(self, trial: Trial, result: TrialResult) -> None:
        """A failure isn't saved, so that a rerun tries again."""
        self.fitted += 1
        if result.failure:
            self.failures.setdefault(trial.configuration, result.failure)
            self.scores[trial] = np.nan
        else:
            write_file(self._file(trial), result.content)
            self._settle(trial, load(result.content)[OUT_OF_FOLD])

    def tried(self) -> list[Configuration]:
        """From the simplest."""
        tried = {trial.configuration for trial in self.scores}
        return [each for each in self.spec.space if each in tried]

    def fold_scores(self, configuration: Configuration) -> list[float]:
        """Of the folds that it was fitted on."""
        trials = (Trial(configuration, fold) for fold in range(self.spec.n_folds))
        return [self.scores[trial] for trial in trials if trial in self._out_of_fold]

    def out_of_fold(self) -> dict[Configuration, Array]:
        """(validated patients, draws, scores) of each configuration that has every fold."""
        spec = self.spec
        unsorted = np.argsort(np.argsort(spec.validated.folds, kind="stable"))
        return {
            each: np.concatenate(
                [self._out_of_fold[Trial(each, fold)] for fold in range(spec.n_folds)]
            )[unsorted]
            for each in self.tried()
            if len(self.fold_scores(each)) == spec.n_folds
        }

    def weights(self, trial: Trial) -> dict[str, Array]:
        saved = self._read(trial)
        del saved[OUT_OF_FOLD]
        return saved

    def _settle(self, trial: Trial, scores: Array) -> None:
        self._out_of_fold[trial] = scores
        patients = self.spec.validated.take(self.spec.validated.folds == trial.fold)
        self.scores[trial] = self.spec.task.main_score(scores, patients, patients.once())[0]

    def _read(self, trial: Trial) -> dict[str, Array]:
        return load(read_file(self._file(trial)) or b"")

    def _file(self, trial: Trial) -> str:
        aggregator = self.spec.aggregator(trial.configuration)
        code = self._code_key(type(aggregator), type(aggregator.summary), type(self.spec.task))
        name = short_hash(trial.configuration.model_dump_json(), code)
        return f"{self._folders[trial.configuration.features]}/{name}-{trial.fold}.safetensors"


def _data_key(spec: SearchSpec, read: SearchInput) -> str:
    records = {r.slide_id: (r.digest, r.stamp, r.tiles) for r in read.features.slides()}
    return short_hash(
        version("eigenslide"),
        read.features.recipe.model_dump_json(),
        [([records[slide] for slide in bag.slide_ids], repr(bag.draws)) for bag in read.bags],
        repr(spec.task),
        spec.train.targets.tolist(),
        spec.folds.tolist(),
        spec.train.hospitals,
        spec.draws,
        spec.seed,
    )
