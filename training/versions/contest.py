"""One metric of two versions, on the same patients, none of whom either version learned from."""

import numpy as np

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import values_of
from eigenslide.store.workspace import Workspace
from eigenslide.training.evaluate import evaluate
from eigenslide.training.evaluation.metrics import Calls, Patients, measure
from eigenslide.training.known_scores import ScoreSheet, evidence_of, require_comparable
from eigenslide.training.model import TrainedModel
from eigenslide.training.registry import load_model
from eigenslide.training.results import Evaluation
from eigenslide.training.settings import EvaluateSettings
from eigenslide.training.versions.settings import PromoteSettings

_OTHER_WAYS = "pass --labels with patients that neither saw, or --force"


class Contest(Frozen):
    metric: str
    patients: int
    champion: float
    challenger: float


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
        first = _evaluated(champion, held, settings.champion_features, settings)
        second = _evaluated(challenger, new, settings.features, settings)
        _require_same_cohort(first, second)
        patients, values = first.patients, [getattr(e, settings.metric) for e in (first, second)]
    else:
        if settings.features or settings.champion_features:
            raise InputError("--features needs --labels, the table of the patients to compare on")
        sheets = _shared_test_patients(champion, challenger, workspace)
        patients = len(sheets[0].patient_ids)
        values = [_measured(sheet, held.classes, settings.metric) for sheet in sheets]
    if not np.isfinite(np.array(values, float)).all():
        raise InputError(f"these patients leave {settings.metric} undefined; {_OTHER_WAYS}")
    return Contest(
        metric=settings.metric, patients=patients, champion=values[0], challenger=values[1]
    )


def _evaluated(
    uri: str, model: TrainedModel, features: str, settings: PromoteSettings
) -> Evaluation:
    own = {
        "model": uri,
        "features": features or settings.features or model.spec.lineage.features,
        "target": settings.target or model.spec.target,
    }
    return evaluate(**values_of(settings, EvaluateSettings, **own))


def _require_same_cohort(first: Evaluation, second: Evaluation) -> None:
    a, b = ({p for p, why in e.excluded.items() if why != "no label"} for e in (first, second))
    if a != b:
        raise InputError(
            f"only one of the two feature sets has tiles of {some_of(sorted(a ^ b))}; embed them, "
            "or leave them out of the table"
        )
    if first.bag_sizes_matched != second.bag_sizes_matched:
        raise InputError("bag size predicts the label in one feature set; pass --bag-size match")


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


def _measured(sheet: ScoreSheet, classes: tuple[str, ...], metric: str) -> float:
    place = np.vectorize(classes.index)
    two = dict(zip(classes, (1 - sheet.probabilities, sheet.probabilities), strict=False))
    probabilities = np.stack([(sheet.by_class or two)[name] for name in classes], axis=-1)
    labels = place(sheet.labels)
    together = np.zeros_like(labels)
    calls = Calls(probabilities, place(sheet.predictions))
    patients = Patients(labels, together, together)
    return float(measure(calls, patients, np.ones((1, len(labels))))[metric][0])
