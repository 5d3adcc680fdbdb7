"""Trials, each one configuration fitted without one fold, and their saved results."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from statistics import fmean
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from eigenslide.core.arrays import Array
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import is_remote, list_files, read_file, write_file
from eigenslide.core.settings import Workspace
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.data.bags import code_key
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


class FitCache:
    """A search's finished trials, each in a file that is named for all that determines it."""

    def __init__(self, spec: SearchSpec, workspace: Workspace) -> None:
        """The files lie beside features on S3, so that a driver on any machine can resume."""
        self.spec = spec
        self.scores: dict[Trial, float] = {}
        """Each settled trial's main metric on its fold. NaN if undefined, and -inf if it failed."""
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
        self._by_fold: dict[Configuration, dict[int, float]] = {}

    def load(self, trial: Trial) -> bool:
        """Settle a trial from an earlier run's file, if there is a whole one."""
        if self._saved and self._file(trial) in self._saved:
            with suppress(SafetensorError):
                self._settle(trial, self._read(trial)[OUT_OF_FOLD])
        return trial in self.scores

    def record(self, trial: Trial, result: TrialResult) -> None:
        """A failure isn't saved, so that a rerun tries again."""
        if trial in self.scores:
            return
        self.fitted += 1
        if result.failure:
            self.failures.setdefault(trial.configuration, result.failure)
            self.scores[trial] = -np.inf
            self._by_fold.setdefault(trial.configuration, {})
        else:
            write_file(self._file(trial), result.content)
            self._settle(trial, load(result.content)[OUT_OF_FOLD])

    def tried(self) -> list[Configuration]:
        """From the simplest. Another thread may ask while results arrive."""
        return sorted(self._by_fold.copy(), key=self.spec.complexity)

    def fold_scores(self, configuration: Configuration) -> list[float]:
        """Of the folds that it was fitted on."""
        return [score for _, score in sorted(self._by_fold[configuration].copy().items())]

    def standing(self, configuration: Configuration) -> tuple[int, float]:
        """On how many folds it has a score, and their mean."""
        own = [score for score in self.fold_scores(configuration) if not math.isnan(score)]
        return len(own), fmean(own or [0])

    def best_so_far(self) -> float | None:
        """The best mean score among the configurations that have been fitted on the most folds."""
        folds, score = max(map(self.standing, self._by_fold.copy()), default=(0, 0))
        return score if folds else None

    def out_of_fold(self) -> dict[Configuration, Array]:
        """(validated patients, draws, scores) of each configuration that never failed.

        One that was stopped early has NaN for the patients of the other folds.
        """
        spec, found = self.spec, {}
        for each in self.tried():
            if each not in self.failures:
                found[each] = np.full((len(spec.validated), spec.draws, spec.task.n_scores), np.nan)
                for fold in self._by_fold[each]:
                    found[each][spec.validated.folds == fold] = self._out_of_fold[Trial(each, fold)]
        return found

    def weights(self, trial: Trial) -> dict[str, Array]:
        saved = self._read(trial)
        del saved[OUT_OF_FOLD]
        return saved

    def _settle(self, trial: Trial, scores: Array) -> None:
        self._out_of_fold[trial] = scores
        patients = self.spec.validated.take(self.spec.validated.folds == trial.fold)
        self.scores[trial] = self.spec.task.main_score(scores, patients, patients.once())[0]
        self._by_fold.setdefault(trial.configuration, {})[trial.fold] = self.scores[trial]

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
