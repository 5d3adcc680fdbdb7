"""All that a workspace records of some patients beside its store: first found, and then erased."""

import json
import os
import re
import shutil
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Set
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from eigenslide.core.errors import EigenslideError, JobError
from eigenslide.core.locations import absolute, exists, is_remote, write_file
from eigenslide.core.settings import Workspace
from eigenslide.store.sidecars import file_name_of
from eigenslide.training.erasure.mentions import DOCUMENT_SUFFIXES, Mentions, Redactor
from eigenslide.training.registry.client import (
    ARTIFACTS,
    DATABASE,
    EXPERIMENT,
    mlflow_client,
    shared_uri,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

MAX_TEXT_BYTES = 2**28

_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".md", ".json", ".yaml", ".yml", ".html"}
_NAMING_KEY = re.compile("slide|patient|heatmaps|regions|error")
_SEPARATOR = re.compile(r"""[,;\t"<>\r\n]""")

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

OWN_FOLDERS = (ARTIFACTS, "reports", "heatmaps", "jobs", "search")


class RemoteEdit(NamedTuple):
    run_id: str
    name: str
    content: bytes
    is_ours: bool
    """On a shared server, another study may give the same id to another person."""


class WorkspaceRecords:
    def __init__(
        self, workspace: Workspace, redactor: Redactor, *, slides: Set[str], sets: Collection[str]
    ) -> None:
        self._workspace, self._redactor = workspace, redactor
        edited = {file: redactor.edited(file) for file in _local_documents(workspace)}
        self._edits = {file: content for file, content in edited.items() if content is not None}
        reports = (f for f in _files_under(workspace.root / "reports") if f.suffix == ".html")
        self._removals = [
            *(report for report in reports if redactor.edited(report) is not None),
            *_heatmaps_of(workspace, slides),
            *_jobs_of(workspace, redactor.named),
            *_unpacked_images_of(workspace, redactor.named),
        ]
        self._remote: list[RemoteEdit] = []
        self.outage: str | None = None
        """Why the tracking server couldn't be purged."""
        if shared_uri():
            try:
                self._remote = _remote_edits(workspace, redactor, sets)
            except (EigenslideError, OSError) as error:
                self.outage = str(error)

    def __bool__(self) -> bool:
        return bool(self._edits or self._removals or any(edit.is_ours for edit in self._remote))

    @property
    def foreign_runs(self) -> list[str]:
        """Runs on the tracking server that use the same ids, but another store or feature set."""
        return sorted({edit.run_id for edit in self._remote if not edit.is_ours})

    def erase(self) -> tuple[list[str], list[str]]:
        """The files that were rewritten, and those that were removed."""
        root = self._workspace.root
        for file, content in self._edits.items():
            write_file(str(file), content)
        for path in self._removals:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        # A write that was killed leaves its content under a name that says nothing.
        for folder in OWN_FOLDERS:
            for file in (root / folder).rglob(".*.partial"):
                file.unlink(missing_ok=True)
        _clean_database(self._workspace, self._redactor.named)
        rewritten = list(map(str, self._edits))
        if ours := [edit for edit in self._remote if edit.is_ours]:
            try:
                _upload(self._workspace, ours)
                rewritten += [f"runs:/{edit.run_id}/{edit.name}" for edit in ours]
            except (EigenslideError, OSError) as error:
                self.outage = str(error)
        return rewritten, list(map(str, self._removals))


def others_that_name(workspace: Workspace, mentions: Mentions, *, spared: Set[Path]) -> list[Path]:
    """The user's own files in the workspace, by their names or, if they are text, their content."""
    return [
        file
        for file in _files_under(workspace.root, spared=spared)
        if _names_them(str(file.relative_to(workspace.root)), mentions)
        or _holds_them(file, mentions)
    ]


def _heatmaps_of(workspace: Workspace, slides: Set[str]) -> list[Path]:
    names = set(map(file_name_of, slides))
    return [file for file in _files_under(workspace.root / "heatmaps") if file.stem in names]


def _jobs_of(workspace: Workspace, mentions: Mentions) -> list[Path]:
    """All parts of the jobs that name them. A server keeps each part as KIND/ID or KIND/ID.json."""
    jobs = defaultdict(list)
    for part in sorted((workspace.root / "jobs").glob("*/*")):
        jobs[part.stem].append(part)
    return [
        part
        for parts in jobs.values()
        if any(_names_them(text, mentions) for each in parts for text in _texts_of_job(each))
        for part in parts
    ]


def _unpacked_images_of(workspace: Workspace, mentions: Mentions) -> list[Path]:
    """`reproduce idh1` unpacks its table there, and does so again if the folder is gone."""
    labels = sorted((workspace.root / "images").glob("*/labels.csv"))
    return [file.parent for file in labels if _holds_them(file, mentions)]


def _files_under(root: Path, *, spared: Set[Path] = frozenset()) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if Path(folder, name) not in spared)
        yield from (Path(folder, name) for name in sorted(names))


def _texts_of_job(part: Path) -> Iterator[str]:
    if part.is_dir() and part.parent.name == "uploads":
        yield from (file.name for file in _files_under(part))
    elif part.suffix == ".json":
        try:
            yield from _naming_texts(json.loads(part.read_bytes()))
        except ValueError:
            yield part.read_text(errors="replace")


def _naming_texts(value: object, key: str = "") -> Iterator[str]:
    """Other fields hold states and classes, which an id such as `1` would match."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _naming_texts(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _naming_texts(each, key)
    elif isinstance(value, str) and _NAMING_KEY.search(key):
        yield value


def _names_them(text: str, mentions: Mentions) -> bool:
    return any(map(mentions.is_erased, text.split("/"))) or mentions.are_in(text)


def _holds_them(file: Path, mentions: Mentions) -> bool:
    try:
        if file.suffix.lower() not in _TEXT_SUFFIXES or file.stat().st_size > MAX_TEXT_BYTES:
            return False
        with file.open(errors="replace") as lines:
            cells = (
                c for line in lines if mentions.may_be_in(line) for c in _SEPARATOR.split(line)
            )
            return any(map(mentions.are_in, cells))
    except OSError:
        return False


def _local_documents(workspace: Workspace) -> list[Path]:
    """Each run's own files. A model's folder holds hashes and weights, and must stay as it is."""
    files = (workspace.root / ARTIFACTS).glob("*/artifacts/**/*")
    return [
        file
        for file in sorted(files)
        if file.suffix in DOCUMENT_SUFFIXES
        and file.is_file()
        and file.relative_to(workspace.root).parts[3] != "model"
    ]


def _clean_database(workspace: Workspace, mentions: Mentions) -> None:
    """SQLite keeps old text in its free pages, so the file is rebuilt even if no row changes."""
    if not exists(path := workspace.root / DATABASE):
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


def _remote_edits(
    workspace: Workspace, redactor: Redactor, sets: Collection[str]
) -> list[RemoteEdit]:
    edits = []
    with mlflow_client(workspace) as client:
        for run in _searches(client):
            run_id, ours = run.info.run_id, _is_ours(run, workspace, sets)
            names = [
                f.path for f in client.list_artifacts(run_id) if f.path.endswith(DOCUMENT_SUFFIXES)
            ]
            with tempfile.TemporaryDirectory() as scratch:
                for name in names:
                    file = Path(client.download_artifacts(run_id, name, scratch))
                    if (content := redactor.edited(file)) is not None:
                        edits.append(RemoteEdit(run_id, name, content, ours))
    return edits


def _upload(workspace: Workspace, edits: list[RemoteEdit]) -> None:
    with mlflow_client(workspace) as client, tempfile.TemporaryDirectory() as scratch:
        for edit in edits:
            (file := Path(scratch, edit.name)).write_bytes(edit.content)
            client.log_artifact(edit.run_id, str(file))


def _searches(client: MlflowClient) -> Iterator[Run]:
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


def _is_ours(run: Run, workspace: Workspace, sets: Collection[str]) -> bool:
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
