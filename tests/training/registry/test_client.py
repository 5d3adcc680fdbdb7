import shutil
import sqlite3
from contextlib import closing

import pytest

from eigenslide.core.errors import JobError
from eigenslide.core.settings import Workspace
from eigenslide.training.registry import client as registry
from eigenslide.training.registry.models import models_of


def opened(root):
    return registry.mlflow_client(Workspace(root, str(root / "store")))


def dump_of(root):
    with closing(sqlite3.connect(root / registry.DATABASE)) as database:
        return "\n".join(database.iterdump())


def test_a_move_is_followed_in_every_table_or_in_none(tmp_path, monkeypatch):
    (old := tmp_path / "old").mkdir()
    with opened(old) as client:
        experiment = client.create_experiment(registry.EXPERIMENT, (old / "artifacts").as_uri())
        run = client.create_run(experiment).info
        client.create_registered_model("m")
        client.create_model_version("m", f"{run.artifact_uri}/model", run.run_id)
    new = shutil.copytree(old, tmp_path / "new")
    before = dump_of(new)

    with monkeypatch.context() as patch:
        patch.setattr(registry, "_PATH_COLUMNS", (*registry._PATH_COLUMNS, ("runs", "dropped")))
        with pytest.raises(JobError, match=r"has no runs\.dropped"), opened(new):
            pass
    assert dump_of(new) == before

    with opened(new):
        assert dump_of(new) == before.replace(old.as_uri(), new.as_uri()) != before


def test_a_registry_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    workspace = Workspace(tmp_path, str(tmp_path / "store"))
    assert models_of(workspace, "set") == {}
    (tmp_path / "mlflow.db").symlink_to("mlflow.db")
    with pytest.raises(OSError, match=r"mlflow\.db"):
        models_of(workspace, "set")
