"""Which registered models learned from a part of the store."""

from collections.abc import Iterable

from eigenslide.store.identifiers import loose_id, patient_id_of
from eigenslide.store.workspace import Workspace
from eigenslide.training.mlflow_client import mlflow_client
from eigenslide.training.model import fingerprint
from eigenslide.training.registry import all_versions, has_registry, load_model


def models_of(workspace: Workspace, features: str) -> dict[str, str]:
    """The URI of each version that learned from a feature set, with the tag that it pins."""
    if not has_registry(workspace):
        return {}
    with mlflow_client(workspace) as client:
        versions = all_versions(client, f"tags.features = '{features}'")
    return {f"models:/{v.name}/{v.version}": v.tags["store_tag"] for v in versions}


def models_trained_on(
    workspace: Workspace, features: str, *, patients: Iterable[str], contents: Iterable[str]
) -> list[str]:
    """The versions that learned from any of these patients, or from slides with this content."""
    ids = {fingerprint(loose_id(patient_id_of(patient))) for patient in patients}
    slides = set(map(fingerprint, contents))
    lineages = {
        uri: load_model(uri, workspace).spec.lineage for uri in models_of(workspace, features)
    }
    return [uri for uri, of in lineages.items() if ids & {*of.patients} or slides & {*of.slides}]
