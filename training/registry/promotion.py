"""The verbs `models promote` and `models rollback`."""

from typing import TYPE_CHECKING

import numpy as np

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen, Workspace, values_of, verb
from eigenslide.training.data.dataset import Notes, Sample
from eigenslide.training.evaluate import score_cohort
from eigenslide.training.evaluation.score_files import ScoreSheet, evidence_of, require_comparable
from eigenslide.training.evaluation.scores import INTERVAL_PERCENTILES, exact_interval, resamples
from eigenslide.training.model.held_out import HeldOut
from eigenslide.training.model.trained import TrainedModel
from eigenslide.training.registry.models import (
    CHALLENGER,
    CHAMPION,
    all_versions,
    existing_registry,
    find_model,
    find_version,
    is_registered,
    load_model,
    why_unfit,
)
from eigenslide.training.registry.settings import PromoteSettings, RollbackSettings
from eigenslide.training.settings import EvaluateSettings
from eigenslide.training.tasks.metrics import Calls, Patients, measure

if TYPE_CHECKING:
    from mlflow import MlflowClient

_OTHER_WAYS = "pass --labels with patients that neither saw, or --force"

_FORMER_CHAMPIONS = "former_champions"
_MOST_REMEMBERED = 100
_ROUNDING = 1e-9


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


class Promotion(Frozen):
    model: str
    champion: int
    previous: int | None
    contest: Contest | None = None
    """None if nothing was compared."""


@verb(PromoteSettings)
def models_promote(settings: PromoteSettings) -> Promotion:
    """Move the alias champion, or raise an `InputError` with the figures that forbid it."""
    workspace, given = Workspace.of(settings), settings.model
    with existing_registry(workspace) as client:
        found = find_version(
            client, given if is_registered(given) else f"models:/{given}@{CHALLENGER}"
        )
        name, new = found.name, int(found.version)
        held = _holder(client, name, CHAMPION)
        if held == new:
            raise InputError(f"version {new} of {name!r} is the champion already")
        result = None
        if settings.force or held is None:
            # Even by force, a version that doesn't load must not become what servers follow.
            load_model(f"models:/{name}/{new}", workspace)
        else:
            result = contest(f"models:/{name}/{held}", f"models:/{name}/{new}", settings)
            _require_no_worse(result, held, new)
        if not settings.force and (why := why_unfit(client, found)):
            raise InputError(f"nothing changed, as {why}")
        if _holder(client, name, CHAMPION) != held:
            raise InputError(f"the champion of {name!r} changed meanwhile; run this again")
        _remember(client, name, [*_former(client, name), *([held] if held else [])])
        client.set_registered_model_alias(name, CHAMPION, str(new))
        if _holder(client, name, CHALLENGER) == new:
            client.delete_registered_model_alias(name, CHALLENGER)
        grounds = result.model_dump_json() if result else "without a comparison"
        client.set_model_version_tag(name, str(new), "promoted", grounds)
    return Promotion(model=name, champion=new, previous=held, contest=result)


@verb(RollbackSettings)
def models_rollback(settings: RollbackSettings) -> Promotion:
    """Undo the last promotion. Run again, it undoes the one before."""
    name = settings.model
    if is_registered(name):
        raise InputError(
            "rollback takes a model's name; to choose a version, promote it by --force"
        )
    with existing_registry(Workspace.of(settings)) as client:
        held = _holder(client, name, CHAMPION)
        existing = {int(each.version) for each in all_versions(client, f"name = '{name}'")}
        former = [version for version in _former(client, name) if version in existing]
        while former and former[-1] == held:
            former.pop()
        if not former:
            raise InputError(
                f"{name!r} has no earlier champion; to choose a version, run "
                f"`models promote models:/{name}/VERSION --force`"
            )
        client.set_registered_model_alias(name, CHAMPION, str(former[-1]))
        _remember(client, name, former[:-1])
        if held and _holder(client, name, CHALLENGER) is None:
            client.set_registered_model_alias(name, CHALLENGER, str(held))
    return Promotion(model=name, champion=former[-1], previous=held)


def _require_no_worse(result: Contest, held: int, new: int) -> None:
    if result.challenger < result.champion - _ROUNDING:
        raise InputError(
            f"version {new} is worse than the champion, version {held}: {result.metric} "
            f"{result.challenger:.4f} against {result.champion:.4f} on {result.patients:,} "
            f"held-out patients, a difference of {result.shown_difference}. Nothing changed; "
            "--force promotes it anyway"
        )


def _holder(client: "MlflowClient", name: str, alias: str) -> int | None:
    version = find_model(client, name).aliases.get(alias)
    return None if version is None else int(version)


def _former(client: "MlflowClient", name: str) -> list[int]:
    listed = find_model(client, name).tags.get(_FORMER_CHAMPIONS, "")
    return [int(word) for word in listed.split() if word.isdecimal()]


def _remember(client: "MlflowClient", name: str, versions: list[int]) -> None:
    listed = " ".join(map(str, versions[-_MOST_REMEMBERED:]))
    client.set_registered_model_tag(name, _FORMER_CHAMPIONS, listed or "none")
