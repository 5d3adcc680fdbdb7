"""The unit of work: one configuration, fitted without one fold and scored on it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save
from threadpoolctl import threadpool_limits

from eigenslide.core.arrays import Array
from eigenslide.core.errors import EigenslideError, storage_errors
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import is_remote, list_files, read_file, write_file
from eigenslide.core.settings import Workspace
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.aggregators.base import Aggregator
from eigenslide.training.aggregators.registry import Configuration, aggregator_class
from eigenslide.training.aggregators.summaries import Summary, merge
from eigenslide.training.data.bags import Lazy, Source, Summaries, code_key
from eigenslide.training.tasks.metrics import Patients, discrimination

OUT_OF_FOLD = "out of fold"


class Fit(NamedTuple):
    configuration: int
    fold: int


class Outcome(NamedTuple):
    """A fit's weights and out-of-fold probabilities as safetensors, or why there are none."""

    content: bytes = b""
    failure: str = ""


@dataclass(frozen=True)
class Job:
    """All that fits depend on. Test patients are no part of it."""

    features: FeatureSet
    sources: Sequence[Source]
    labels: Array
    folds: Array
    """The fold that each patient is held out in. A patient of fold -1 is only trained on."""
    n_classes: int
    configurations: Sequence[Configuration]
    seed: int

    @property
    def n_folds(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def draws(self) -> int:
        return max(len(source.draws.sizes) if source.draws else 1 for source in self.sources)

    @cached_property
    def summaries(self) -> list[Summary]:
        """What is computed for each configuration. One PCA serves every count of eigenvectors."""
        needs = [self.aggregator(i).summary for i in range(len(self.configurations))]
        served = merge(needs)
        return [served[need] for need in needs]

    def aggregator(self, configuration: int) -> Aggregator[Any]:
        width = self.features.recipe.fold_width
        return self.configurations[configuration].build(width, self.n_classes)

    def source(self, patient: int, fold: int) -> Source:
        """A patient's tiles as one fold's fit sees them.

        Learned features are comparable only within one network, so all come from the fold's.
        Learned probabilities are overconfident on a network's own training tiles, so each
        patient's come from the network that held that patient out.
        """
        recipe = self.features.recipe
        if recipe.folds is None:
            return self.sources[patient]
        block = int(self.folds[patient]) if recipe.holds == "probabilities" else fold
        return replace(self.sources[patient], block=block)

    @cached_property
    def all_sources(self) -> list[Source]:
        """What any fit reads."""
        pairs = np.ndindex(len(self.sources), self.n_folds)
        return list(dict.fromkeys(self.source(patient, fold) for patient, fold in pairs))


def run_fit(job: Job, fit: Fit, summaries: Summaries, *, device: str = "cpu") -> Outcome:
    """Fit on one thread. A configuration that breaks is an outcome, so that the others go on."""
    aggregator, summary = job.aggregator(fit.configuration), job.summaries[fit.configuration]
    train, held_out = np.flatnonzero(job.folds != fit.fold), np.flatnonzero(job.folds == fit.fold)
    bags = Lazy(len(train), lambda i: summaries.of(summary, job.source(train[i], fit.fold)))
    probabilities = np.empty((len(held_out), job.draws, job.n_classes))
    try:
        with threadpool_limits(1), storage_errors():
            aggregator.fit(bags, job.labels[train], seed=job.seed + fit.fold, device=device)
            for row, patient in enumerate(held_out.tolist()):
                source = job.source(patient, fit.fold)
                probabilities[row] = aggregator.predict(summaries.of(summary, source))
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            return Outcome(failure="its scores are NaN, or are not probabilities")
        return Outcome(save({**aggregator.state(), OUT_OF_FOLD: probabilities}))
    except (EigenslideError, OSError):
        raise
    except Exception as error:
        return Outcome(failure=f"{type(error).__name__}: {error}")


def ledger_folder(job: Job, workspace: Workspace) -> str:
    """Beside features on S3, so that a driver on any machine resumes; else in the workspace."""
    uri = job.features.search_uri
    return uri if is_remote(uri) else str(workspace.folder("search"))


class Ledger:
    """The outcomes of one search. A fit from an earlier run counts once it has been recalled."""

    def __init__(self, job: Job, folder: str | Path) -> None:
        self.job = job
        self.aurocs: dict[Fit, float] = {}
        """Every settled fit's AUROC on its fold. NaN if that is undefined, or the fit failed."""
        self.failures: dict[int, str] = {}
        self.fitted = 0
        self._folder = f"{folder}/{_data_key(job)}"
        self._saved = {file.base_name for file in list_files(self._folder)}
        kinds = [
            (aggregator_class(configuration.aggregator), type(summary))
            for configuration, summary in zip(job.configurations, job.summaries, strict=True)
        ]
        code = {pair: code_key(*pair) for pair in set(kinds)}
        self._names = [
            short_hash(configuration.model_dump_json(), code[pair])
            for configuration, pair in zip(job.configurations, kinds, strict=True)
        ]
        self._probabilities: dict[Fit, Array] = {}

    def recall(self, fit: Fit) -> bool:
        """Settle a fit from its file, if there is a whole one."""
        if self._name(fit) in self._saved:
            with suppress(SafetensorError):
                self._settle(fit, self._read(fit)[OUT_OF_FOLD])
        return fit in self.aurocs

    def record(self, fit: Fit, outcome: Outcome) -> None:
        """A failure isn't saved, so that a rerun tries again."""
        self.fitted += 1
        if outcome.failure:
            self.failures.setdefault(fit.configuration, outcome.failure)
            self.aurocs[fit] = np.nan
        else:
            write_file(f"{self._folder}/{self._name(fit)}", outcome.content)
            self._settle(fit, load(outcome.content)[OUT_OF_FOLD])

    def folds_done(self, configuration: int) -> list[int]:
        folds = range(self.job.n_folds)
        return [fold for fold in folds if Fit(configuration, fold) in self._probabilities]

    def out_of_fold(self, configuration: int) -> Array:
        """A complete configuration's (patients, draws, classes), for patients with a fold."""
        folds = self.job.folds[self.job.folds >= 0]
        probabilities = np.empty((len(folds), self.job.draws, self.job.n_classes))
        for fold in range(self.job.n_folds):
            probabilities[folds == fold] = self._probabilities[Fit(configuration, fold)]
        return probabilities

    def weights(self, fit: Fit) -> dict[str, Array]:
        saved = self._read(fit)
        del saved[OUT_OF_FOLD]
        return saved

    def _settle(self, fit: Fit, probabilities: Array) -> None:
        self._probabilities[fit] = probabilities
        labels = self.job.labels[self.job.folds == fit.fold]
        together = np.zeros_like(labels)
        self.aurocs[fit] = discrimination(probabilities, Patients(labels, together, together))[0]

    def _read(self, fit: Fit) -> dict[str, Array]:
        return load(read_file(f"{self._folder}/{self._name(fit)}") or b"")

    def _name(self, fit: Fit) -> str:
        return f"{self._names[fit.configuration]}-{fit.fold}.safetensors"


def _data_key(job: Job) -> str:
    records = {r.slide_id: (r.digest, r.stamp, r.tiles) for r in job.features.slides()}
    return short_hash(
        version("eigenslide"),
        job.features.recipe.model_dump_json(),
        [([records[slide] for slide in s.slide_ids], repr(s.draws)) for s in job.sources],
        job.labels.tolist(),
        job.folds.tolist(),
        job.seed,
    )
