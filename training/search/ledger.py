"""Finished fits, each in a file named for everything that determines it."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from eigenslide.store.layout import short_hash
from eigenslide.store.locations import is_remote, list_files, read_file, write_file
from eigenslide.store.workspace import Workspace
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.registry import aggregator_class
from eigenslide.training.evaluation.metrics import Patients, discrimination
from eigenslide.training.search.fits import OUT_OF_FOLD, Fit, Job, Outcome
from eigenslide.training.search.source_code import code_key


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
