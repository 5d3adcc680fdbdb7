"""Erasing patients from MLflow: the workspace's own files, and a tracking server."""

import sqlite3
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from eigenslide.store.errors import JobError
from eigenslide.store.locations import absolute, is_remote
from eigenslide.store.workspace import Workspace
from eigenslide.training.erasure.documents import SUFFIXES, Editor
from eigenslide.training.erasure.mentions import Mentions
from eigenslide.training.mlflow_client import ARTIFACTS, DATABASE, EXPERIMENT, mlflow_client

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# What people may have typed into MLflow's pages. The two tags lead from a version to the store.
_FREE_TEXT = (
    ("params", "value", "key != 'features'"),
    ("tags", "value", "key != 'mlflow.parentRunId'"),
    ("experiment_tags", "value", "1"),
    ("registered_models", "description", "1"),
    ("registered_model_tags", "value", "1"),
    ("model_versions", "description", "1"),
    ("model_version_tags", "value", "key NOT IN ('features', 'store_tag')"),
)


class RemoteEdit(NamedTuple):
    run_id: str
    name: str
    content: bytes
    is_ours: bool
    """On a shared server, another study may give the same id to another person."""


def local_documents(workspace: Workspace) -> list[Path]:
    """Each run's own files. A model's folder holds hashes and weights, and must stay as it is."""
    files = (workspace.root / ARTIFACTS).glob("*/artifacts/**/*")
    return [
        file
        for file in sorted(files)
        if file.suffix in SUFFIXES
        and file.is_file()
        and file.relative_to(workspace.root).parts[3] != "model"
    ]


def clean_database(workspace: Workspace, mentions: Mentions) -> None:
    """SQLite keeps old text in its free pages, so the file is rebuilt even if no row changes."""
    if not (path := workspace.root / DATABASE).exists():
        return
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            database.create_function(
                "redacted", 1, lambda text: text and mentions.redacted_where_certain(text)
            )
            with database:
                for table, column, rows in _FREE_TEXT:
                    database.execute(
                        f"UPDATE {table} SET {column} = redacted({column}) "
                        f"WHERE {rows} AND {column} != redacted({column})"
                    )
            database.execute("VACUUM")
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.Error as error:
        raise JobError(
            f"can't purge {path}: {error}; stop what uses it, and purge again"
        ) from error


def remote_edits(workspace: Workspace, editor: Editor, sets: Collection[str]) -> list[RemoteEdit]:
    edits = []
    with mlflow_client(workspace) as client:
        for run in _searches(client):
            run_id, ours = run.info.run_id, _is_ours(run, workspace, sets)
            names = [f.path for f in client.list_artifacts(run_id) if f.path.endswith(SUFFIXES)]
            with tempfile.TemporaryDirectory() as scratch:
                for name in names:
                    file = Path(client.download_artifacts(run_id, name, scratch))
                    if (content := editor.edited(file)) is not None:
                        edits.append(RemoteEdit(run_id, name, content, ours))
    return edits


def upload(workspace: Workspace, edits: list[RemoteEdit]) -> None:
    with mlflow_client(workspace) as client, tempfile.TemporaryDirectory() as scratch:
        for edit in edits:
            (file := Path(scratch, edit.name)).write_bytes(edit.content)
            client.log_artifact(edit.run_id, str(file))


def _searches(client: "MlflowClient") -> Iterator["Run"]:
    """The parent runs, which hold the files. Deleting a run in MLflow only hides it."""
    from mlflow.entities import ViewType

    experiment, token = client.get_experiment_by_name(EXPERIMENT), None
    while experiment:
        page = client.search_runs(
            [experiment.experiment_id], run_view_type=ViewType.ALL, page_token=token
        )
        yield from (run for run in page if "mlflow.parentRunId" not in run.data.tags)
        if not (token := page.token):
            return


def _is_ours(run: "Run", workspace: Workspace, sets: Collection[str]) -> bool:
    """A run names its feature set, and its store too unless it was given by a relative path."""
    given = run.data.params
    store = given.get("store") or f"{given.get('workspace', '.')}/store"
    if is_remote(store):
        same_store = absolute(store) == absolute(workspace.store_uri)
    else:
        path = Path(store).expanduser()
        same_store = (
            not path.is_absolute()
            or path.resolve() == Path(absolute(workspace.store_uri)).resolve()
        )
    return same_store and given.get("features") in sets
