"""Where things lie on disk."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from eigenslide.store.settings import WorkspaceSettings


@dataclass(frozen=True)
class Workspace:
    """One study's folder. The store may lie elsewhere."""

    root: Path
    store_uri: str

    @classmethod
    def of(cls, settings: WorkspaceSettings) -> Self:
        root = Path(settings.workspace).expanduser().resolve()
        return cls(root, settings.store or str(root / "store"))

    def folder(self, name: str) -> Path:
        """A subfolder, made on first use."""
        path = self.root / name
        path.mkdir(parents=True, exist_ok=True)
        return path


def cache_folder(name: str) -> Path:
    """A folder on this node for what can be made again, such as converted encoders."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("EIGENSLIDE_CACHE") or caches / "eigenslide") / name
    path.mkdir(parents=True, exist_ok=True)
    return path
