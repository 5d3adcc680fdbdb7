"""One metric of two versions, on the same patients, none of whom either version learned from."""

import numpy as np

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import values_of
from eigenslide.store.workspace import Workspace
from eigenslide.training.evaluate import score_cohort
from eigenslide.training.evaluation.metrics import Calls, Patients, measure
from eigenslide.training.evaluation.scores import INTERVAL_PERCENTILES, exact_interval, resamples
from eigenslide.training.held_out import HeldOut
from eigenslide.training.known_scores import ScoreSheet, evidence_of, require_comparable
from eigenslide.training.model import TrainedModel
from eigenslide.training.registry import load_model
from eigenslide.training.sample import Notes, Sample
from eigenslide.training.settings import EvaluateSettings
from eigenslide.training.versions.settings import PromoteSettings

_OTHER_WAYS = "pass --labels with patients that neither saw, or --force"


class Contest(Frozen):
    metric: str
    patients: int
    champion: float
    challenger: float
    difference: float
    interval: tuple[float, float]
    """Of the difference: 95%, from bootstrap samples of patients that both versions share."""

    @property
    def shown_difference(self) -> str:
        return f"{self.difference:+.3f} ({self.interval[0]:+.3f} to {self.interval[1]:+.3f})"


def contest(champion: str, challenger: str, settings: PromoteSettings) -> Contest:
    """The versions are given as URIs."""
    workspace = Workspace.of(settings)
    held, new = (load_model(uri, workspace) for uri in (champion, challenger))
    if held.classes != new.classes:
        raise InputError(
            f"the champion's classes are {some_of(held.classes)}, and the challenger's "
            f"{some_of(new.classes)}; register it under another name, or pass --force"
        )
    if held.spec.target.casefold() != new.spec.target.casefold() and not (
        settings.labels and settings.target
    ):
        raise InputError(
            f"the champion predicts {held.spec.target!r}, and the challenger {new.spec.target!r}; "
            "if these are one thing, pass --labels with its --target"
        )
    if settings.labels:
        sample, first = _evaluated(champion, held, settings.champion_features, settings)
        other, second = _evaluated(challenger, new, settings.features, settings)
        if unshared := sorted({*sample.cohort.patient_ids} ^ {*other.cohort.patient_ids}):
            raise InputError(
                f"only one of the two feature sets has tiles of {some_of(unshared)}; embed them, "
                "or leave them out of the table"
            )
        if first.scores.bag_sizes_matched != second.scores.bag_sizes_matched:
            raise InputError(
                "bag size predicts the label in one feature set; pass --bag-size match"
            )
        labels, calls = sample.cohort.labels, [first.calls, second.calls]
    else:
        if settings.features or settings.champion_features:
            raise InputError("--features needs --labels, the table of the patients to compare on")
        sheets = _shared_test_patients(champion, challenger, workspace)
        labels = np.vectorize(held.classes.index)(sheets[0].labels)
        calls = [_calls(sheet, held.classes) for sheet in sheets]
    together = np.zeros_like(labels)
    samples = resamples(len(labels), settings.bootstraps, settings.seed)
    weights = np.vstack([np.ones(len(labels)), samples])
    old, latest = (
        measure(each, Patients(labels, together, together), weights)[settings.metric]
        for each in calls
    )
    if np.isnan(old[0] + latest[0]):
        raise InputError(f"these patients leave {settings.metric} undefined; {_OTHER_WAYS}")
    low, high = np.nanpercentile(latest - old, INTERVAL_PERCENTILES)
    if np.isclose(low, high):
        # Versions that agree on these few patients may still differ on this share of others.
        reach = exact_interval(0, np.unique(labels, return_counts=True)[1].min())[1]
        low, high = low - reach, high + reach
    return Contest(
        metric=settings.metric,
        patients=len(labels),
        champion=old[0],
        challenger=latest[0],
        difference=latest[0] - old[0],
        interval=(low, high),
    )


def _evaluated(
    uri: str, model: TrainedModel, features: str, settings: PromoteSettings
) -> tuple[Sample, HeldOut]:
    own = {
        "model": uri,
        "features": features or settings.features or model.spec.lineage.features,
        "target": settings.target or model.spec.target,
    }
    return score_cohort(
        model, EvaluateSettings(**values_of(settings, EvaluateSettings, **own)), Notes()
    )


def _shared_test_patients(champion: str, challenger: str, workspace: Workspace) -> list[ScoreSheet]:
    held, new = (evidence_of(uri, workspace).held_out for uri in (champion, challenger))
    if held is None or new is None:
        lacking = champion if held is None else challenger
        raise InputError(f"{lacking} was tuned without a test split; {_OTHER_WAYS}")
    shared = set(held.patient_ids).intersection(new.patient_ids)
    if 2 * len(shared) < len(held.patient_ids):
        raise InputError(
            f"the challenger was tested on only {len(shared):,} of the champion's "
            f"{len(held.patient_ids):,} test patients; {_OTHER_WAYS}"
        )
    sheets = [held.of(shared), new.of(shared)]
    require_comparable(*sheets)
    return sheets


def _calls(sheet: ScoreSheet, classes: tuple[str, ...]) -> Calls:
    two = dict(zip(classes, (1 - sheet.probabilities, sheet.probabilities), strict=False))
    probabilities = np.stack([(sheet.by_class or two)[name] for name in classes], axis=-1)
    return Calls(probabilities, np.vectorize(classes.index)(sheet.predictions))
