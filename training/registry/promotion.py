"""The verbs `models promote` and `models rollback`."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen, Workspace, verb
from eigenslide.training.data.dataset import Notes
from eigenslide.training.evaluation.predictions import read_predictions, require_comparable
from eigenslide.training.evaluation.scores import Bootstrap, Estimate
from eigenslide.training.model.held_out import HeldOut, score_cohort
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
    recorded_predictions,
    why_unfit,
)
from eigenslide.training.registry.settings import PromoteSettings, RollbackSettings
from eigenslide.training.tasks.base import Task
from eigenslide.training.tasks.predictions import Predictions

if TYPE_CHECKING:
    from mlflow import MlflowClient

_OTHER_WAYS = "pass --labels with patients that neither saw, or --force"

_FORMER_CHAMPIONS = "former_champions"
_MAX_REMEMBERED = 100
_ROUNDING = 1e-9


class PromotionCheck(Frozen):
    """One metric of two versions, on the same patients, none of whom either learned from."""

    metric: str
    patients: int
    champion: float
    challenger: float
    difference: float
    interval: tuple[float, float]
    """Of the difference: 95%, from bootstrap samples of patients that both versions share."""
    is_worse: bool

    @property
    def shown_difference(self) -> str:
        return Estimate(value=self.difference, interval=self.interval).shown_as_difference


def check_promotion(champion: str, challenger: str, settings: PromoteSettings) -> PromotionCheck:
    """The versions are given as URIs."""
    workspace = Workspace.of(settings)
    held, new = (load_model(uri, workspace) for uri in (champion, challenger))
    task, name = held.task, settings.metric or held.task.main_metric()
    if (task.name, task.score_names) != (new.task.name, new.task.score_names):
        predicted = (some_of(each.score_names or [each.name]) for each in (task, new.task))
        raise InputError(
            "the champion's classes or task are {}, and the challenger's {}; register it under "
            "another name, or pass --force".format(*predicted)
        )
    fair = [name for name, metric in task.metrics.items() if not metric.one_sided]
    if name not in fair:
        raise InputError(f"metric can't be {name!r}; choose from {', '.join(fair)}")
    if held.spec.target.casefold() != new.spec.target.casefold() and not (
        settings.labels and settings.target
    ):
        raise InputError(
            f"the champion predicts {held.spec.target!r}, and the challenger {new.spec.target!r}; "
            "if these are one thing, pass --labels with its --target"
        )
    if settings.labels:
        both = _on_new_patients(held, new, settings)
    elif settings.features or settings.champion_features:
        raise InputError("--features needs --labels, the table of the patients to compare on")
    else:
        both = _on_shared_test_patients(champion, challenger, task, workspace)
    bootstrap, patients = Bootstrap(settings.bootstraps, settings.seed), both[0].patients
    old, latest = (task.measure(each, patients.once())[name] for each in both)
    difference = bootstrap.difference(task, both[1], both[0], name)
    if difference is None or difference.interval is None:
        raise InputError(f"these patients leave {name} undefined; {_OTHER_WAYS}")
    gain = difference.value * (1 if task.metrics[name].higher_is_better else -1)
    return PromotionCheck(
        metric=name,
        patients=len(patients),
        champion=old[0],
        challenger=latest[0],
        difference=difference.value,
        interval=difference.interval,
        is_worse=gain < -_ROUNDING,
    )


def _on_new_patients(
    champion: TrainedModel, challenger: TrainedModel, settings: PromoteSettings
) -> list[Predictions]:
    def scored(model: TrainedModel, features: str) -> HeldOut:
        own = replace(settings, target=settings.target or model.spec.target)
        return score_cohort(model, features or model.spec.lineage.features, own, Notes())

    first = scored(champion, settings.champion_features or settings.features)
    second = scored(challenger, settings.features)
    if unshared := sorted({*first.dataset.patient_ids} ^ {*second.dataset.patient_ids}):
        raise InputError(
            f"only one of the two feature sets has tiles of {some_of(unshared)}; embed them, "
            "or leave them out of the table"
        )
    if first.scores.bag_sizes_matched != second.scores.bag_sizes_matched:
        raise InputError("bag size predicts the label in one feature set; pass --bag-size match")
    return [first.judged, second.judged]


def _on_shared_test_patients(
    champion: str, challenger: str, task: Task, workspace: Workspace
) -> list[Predictions]:
    both = []
    for uri in (champion, challenger):
        if (file := recorded_predictions(uri, workspace).held_out) is None:
            raise InputError(f"{uri} was tuned without a test split; {_OTHER_WAYS}")
        both.append(read_predictions(file, task))
    shared = np.intersect1d(both[0].patients.ids, both[1].patients.ids)
    if 2 * len(shared) < len(both[0]):
        raise InputError(
            f"the challenger was tested on only {len(shared):,} of the champion's "
            f"{len(both[0]):,} test patients; {_OTHER_WAYS}"
        )
    both = [each.take(np.isin(each.patients.ids, shared)) for each in both]
    require_comparable(*both)
    return both


class Promotion(Frozen):
    model: str
    champion: int
    previous: int | None
    contest: PromotionCheck | None = None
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
            result = check_promotion(f"models:/{name}/{held}", f"models:/{name}/{new}", settings)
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


def _require_no_worse(result: PromotionCheck, held: int, new: int) -> None:
    if result.is_worse:
        raise InputError(
            f"version {new} is worse than the champion, version {held}: {result.metric} "
            f"{result.challenger:.4f} against {result.champion:.4f} on {result.patients:,} "
            f"held-out patients, a difference of {result.shown_difference}. Nothing changed; "
            "--force promotes it anyway"
        )


def _holder(client: MlflowClient, name: str, alias: str) -> int | None:
    version = find_model(client, name).aliases.get(alias)
    return None if version is None else int(version)


def _former(client: MlflowClient, name: str) -> list[int]:
    listed = find_model(client, name).tags.get(_FORMER_CHAMPIONS, "")
    return [int(word) for word in listed.split() if word.isdecimal()]


def _remember(client: MlflowClient, name: str, versions: list[int]) -> None:
    listed = " ".join(map(str, versions[-_MAX_REMEMBERED:]))
    client.set_registered_model_tag(name, _FORMER_CHAMPIONS, listed or "none")
