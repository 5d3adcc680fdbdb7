"""The verb `models list`."""

from datetime import UTC, datetime

from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import verb
from eigenslide.store.workspace import Workspace
from eigenslide.training.evaluation.scores import METRICS
from eigenslide.training.model import Lineage
from eigenslide.training.registry import all_versions, existing_registry, find_model
from eigenslide.training.versions.settings import ListSettings

_LINEAGE = ("recipe", *Lineage.model_fields)


class Estimate(Frozen):
    value: float
    interval: tuple[float, float] | None


class Version(Frozen):
    model: str
    version: int
    aliases: list[str]
    created: datetime
    winner: str
    cv: dict[str, Estimate]
    test: dict[str, Estimate]
    lineage: dict[str, str]
    run_id: str


class Versions(Frozen):
    versions: list[Version]


@verb(ListSettings)
def models_list(settings: ListSettings) -> Versions:
    """Every version that eigenslide registered, with its metrics and lineage."""
    with existing_registry(Workspace.of(settings)) as client:
        name = find_model(client, settings.model).name if settings.model else None
        found = all_versions(client, f"name = '{name}'" if name else None)
        ours = [version for version in found if "store_tag" in version.tags]
        aliases = {name: find_model(client, name).aliases for name in {v.name for v in ours}}
        versions = []
        for each in sorted(ours, key=lambda each: (each.name, int(each.version))):
            metrics = client.get_run(str(each.run_id)).data.metrics
            own = [a for a, held in aliases[each.name].items() if int(held) == int(each.version)]
            versions.append(
                Version(
                    model=each.name,
                    version=int(each.version),
                    aliases=sorted(own),
                    created=datetime.fromtimestamp(each.creation_timestamp // 1000, UTC),
                    winner=each.tags["winner"],
                    cv=_estimates(metrics, "cv"),
                    test=_estimates(metrics, "test"),
                    lineage={key: each.tags[key] for key in _LINEAGE if key in each.tags},
                    run_id=str(each.run_id),
                )
            )
    return Versions(versions=versions)


def _estimates(metrics: dict[str, float], prefix: str) -> dict[str, Estimate]:
    estimates = {}
    for name in METRICS:
        if (key := f"{prefix}_{name}") in metrics:
            low, high = metrics.get(f"{key}_low"), metrics.get(f"{key}_high")
            interval = None if low is None or high is None else (low, high)
            estimates[name] = Estimate(value=metrics[key], interval=interval)
    return estimates
