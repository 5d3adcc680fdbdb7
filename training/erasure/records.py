"""All that a workspace records of some patients beside its store: first found, and then erased."""

import shutil
from collections.abc import Collection, Set

from eigenslide.store.errors import EigenslideError
from eigenslide.store.locations import write_file
from eigenslide.store.workspace import Workspace
from eigenslide.training.erasure import files, runs
from eigenslide.training.erasure.documents import Editor
from eigenslide.training.mlflow_client import ARTIFACTS, shared_uri

OWN_FOLDERS = (ARTIFACTS, "reports", "heatmaps", "jobs", "search")


class Records:
    def __init__(
        self, workspace: Workspace, editor: Editor, *, slides: Set[str], sets: Collection[str]
    ) -> None:
        self._workspace, self._editor = workspace, editor
        edited = {file: editor.edited(file) for file in runs.local_documents(workspace)}
        self._edits = {file: content for file, content in edited.items() if content is not None}
        reports = (f for f in files.files_under(workspace.root / "reports") if f.suffix == ".html")
        self._removals = [
            *(report for report in reports if editor.edited(report) is not None),
            *files.heatmaps_of(workspace, slides),
            *files.jobs_of(workspace, editor.named),
            *files.unpacked_images_of(workspace, editor.named),
        ]
        self._remote: list[runs.RemoteEdit] = []
        self.outage: str | None = None
        """Why the tracking server couldn't be purged."""
        if shared_uri():
            try:
                self._remote = runs.remote_edits(workspace, editor, sets)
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
        runs.clean_database(self._workspace, self._editor.named)
        rewritten = list(map(str, self._edits))
        if ours := [edit for edit in self._remote if edit.is_ours]:
            try:
                runs.upload(self._workspace, ours)
                rewritten += [f"runs:/{edit.run_id}/{edit.name}" for edit in ours]
            except (EigenslideError, OSError) as error:
                self.outage = str(error)
        return rewritten, list(map(str, self._removals))
