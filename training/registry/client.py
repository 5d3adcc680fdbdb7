"""Reaching MLflow quietly: the workspace's own SQLite file, or MLFLOW_TRACKING_URI."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from eigenslide.core.errors import InputError, JobError, outage
from eigenslide.core.settings import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE, ARTIFACTS = "mlflow.db", "artifacts"
EXPERIMENT = "eigenslide"

_SWITCHES = {
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # With MLflow's own count, a wrong address takes minutes to fail.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
}
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def shared_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(workspace: Workspace) -> str:
    return shared_uri() or f"sqlite:///{quote(str(workspace.root / DATABASE))}"


def artifact_root(workspace: Workspace) -> str | None:
    """Where runs keep their files. A tracking server decides that for itself."""
    served = tracking_uri(workspace).startswith(("http:", "https:", "databricks"))
    return None if served else (workspace.root / ARTIFACTS).as_uri()


@contextmanager
def mlflow_client(workspace: Workspace) -> Iterator[MlflowClient]:
    """A client that leaves MLflow's global state alone, and whose errors name their cause."""
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from mlflow import MlflowClient, MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    uri = tracking_uri(workspace)
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("mlflow", "alembic"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        if shared_uri():
            client = MlflowClient(uri)
        else:
            # Two jobs that start at once would both create the tables.
            with FileLock(workspace.root / f".{DATABASE}.lock"):
                client = MlflowClient(uri, uri)
                _follow_move(client, workspace.root)
        yield client
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        where = "MLFLOW_TRACKING_URI" if shared_uri() else str(workspace.root / DATABASE)
        kind = InputError if "unsupported URI" in str(error) else JobError
        raise kind(f"MLflow at {where} failed: {str(error).splitlines()[0]}") from error
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise outage("the storage of MLflow's artifacts failed", error) from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _follow_move(client: MlflowClient, root: Path) -> None:
    experiment, here = client.get_experiment_by_name(EXPERIMENT), (root / ARTIFACTS).as_uri()
    if experiment and experiment.artifact_location != here:
        _rewrite_paths(root / DATABASE, old=experiment.artifact_location, new=here)


def _rewrite_paths(file: Path, *, old: str, new: str) -> None:
    """MLflow stores absolute paths, and has no call to change them when a workspace moves."""
    with closing(sqlite3.connect(file, timeout=60)) as database, database:
        for table, column in _PATH_COLUMNS:
            if (column,) not in database.execute("SELECT name FROM pragma_table_info(?)", [table]):
                raise JobError(
                    f"can't follow the move of {file}, as this MLflow has no {table}.{column}; "
                    "move the workspace back, or upgrade eigenslide"
                )
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                {"old": old, "new": new},
            )
