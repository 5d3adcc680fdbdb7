"""Which registered models learned from a part of the store."""

from collections.abc import Iterable
from typing import Any

from eigenslide.store.identifiers import loose_id, patient_id_of
from eigenslide.store.workspace import Workspace
from eigenslide.training.mlflow_client import DATABASE, mlflow_client, shared_uri
from eigenslide.training.model import fingerprint
from eigenslide.training.registry import load_model


def models_of(workspace: Workspace, features: str) -> dict[str, str]:
    """The URI of each version that learned from a feature set, with the tag that it pins."""
    if not shared_uri() and not (workspace.root / DATABASE).exists():
        return {}
    versions: list[Any] = []
    token = None
    with mlflow_client(workspace) as client:
        while True:
            page = client.search_model_versions(f"tags.features = '{features}'", page_token=token)
            versions += page
            if not (token := page.token):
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
