"""The store: a LanceDB database whose tables are feature sets."""

import os
import re
from typing import Self
from uuid import uuid4

from pyarrow.fs import FileSelector

from eigenslide.core.errors import InputError, NotFoundError, some_of
from eigenslide.core.locations import absolute, filesystem, read_file, write_file
from eigenslide.core.settings import Workspace, WorkspaceSettings
from eigenslide.store.commits import require_atomic_commits
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.lance_tables import create_table, open_table
from eigenslide.store.layout import SIDE_FOLDER, schema_of
from eigenslide.store.recipe import Recipe

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


class FeatureStore:
    """The feature sets under one path or s3:// URI."""

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        self.uri = absolute(os.fspath(uri))

    @classmethod
    def of(cls, settings: WorkspaceSettings) -> Self:
        return cls(Workspace.of(settings).store_uri)

    def __repr__(self) -> str:
        return f"FeatureStore({self.uri!r})"

    def names(self) -> list[str]:
        files, path = filesystem(self.uri)
        entries = files.get_file_info(FileSelector(path, allow_not_found=True))
        return sorted(e.base_name.removesuffix(".lance") for e in entries if e.extension == "lance")

    def open(self, name: str, tag: str | None = None) -> FeatureSet:
        """A feature set as it is now, or as it was at `tag`."""
        if name not in (names := self.names()):
            held = f"it holds {some_of(names)}" if names else "run embed or import first"
            raise NotFoundError(f"there is no feature set {name!r} in {self.uri}; {held}")
        return FeatureSet(self.uri, name, tag)

    def open_each(self, name: str | None) -> list[FeatureSet]:
        """The named feature set, or without a name all of them."""
        if name is None and not self.names():
            raise InputError(f"there are no feature sets in {self.uri}; check --workspace")
        return [self.open(each) for each in (self.names() if name is None else [name])]

    def create(self, name: str, recipe: Recipe) -> FeatureSet:
        """The feature set of this name, made if it is new. One with another recipe is refused."""
        check_name(name)
        require_atomic_commits(self.uri)
        if open_table(uri := f"{self.uri}/{name}.lance") is None:
            create_table(uri, schema_of(recipe))
            write_file(self._identity_uri(name), uuid4().hex.encode())
        features = FeatureSet(self.uri, name)
        check_recipe(features, recipe)
        return features

    def identity(self, name: str) -> bytes | None:
        """Changes when a set is deleted or made again, which an open `FeatureSet` can't notice."""
        return read_file(self._identity_uri(name)) if _is_name(name) else None

    def _identity_uri(self, name: str) -> str:
        return f"{self.uri}/{SIDE_FOLDER}/sets/{name}/identity"


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and ".." not in name


def check_name(name: str) -> None:
    if not _is_name(name):
        raise InputError(
            f"{name!r} can't name a feature set; use up to 128 letters, digits, '-', '_' and '.'"
        )


def check_recipe(features: FeatureSet, recipe: Recipe) -> None:
    if differences := features.recipe.differences(recipe):
        raise InputError(
            f"feature set {features.name!r} was made with another recipe: its "
            f"{'; its '.join(differences)}. Use those settings, or another name in --features"
        )
