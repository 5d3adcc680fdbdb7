"""The verbs `models promote` and `models rollback`."""

from typing import TYPE_CHECKING

from eigenslide.store.errors import InputError
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import verb
from eigenslide.store.workspace import Workspace
from eigenslide.training.registry import (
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
from eigenslide.training.versions.contest import Contest, contest
from eigenslide.training.versions.settings import PromoteSettings, RollbackSettings

if TYPE_CHECKING:
    from mlflow import MlflowClient

_FORMER_CHAMPIONS = "former_champions"
_MOST_REMEMBERED = 100
_ROUNDING = 1e-9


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
