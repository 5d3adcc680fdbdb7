"""A program that marks an MLflow run as killed, if the process that started it ends unannounced."""

import json
import sys
from pathlib import Path


def _watch() -> None:
    # Standard input is a pipe, which closes with its other end.
    run = json.loads(sys.stdin.read())
    # MLflow would make a new database where the workspace has been removed.
    if run["database"] is None or Path(run["database"]).exists():
        from mlflow import MlflowClient

        client = MlflowClient(run["uri"])
        client.set_tag(run["id"], *run["tag"])
        client.set_terminated(run["id"], "KILLED")


if __name__ == "__main__":
    _watch()
