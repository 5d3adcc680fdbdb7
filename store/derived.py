"""Arrays computed from a bag, kept so that they are computed once."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenslide.store.layout import short_hash
from eigenslide.store.locations import filesystem, list_files, read_file, remove_file, write_file
from eigenslide.store.recipe import Recipe
from eigenslide.store.records import SlideRecord


@dataclass(frozen=True)
class Derived:
    """Filed by recipe and slide content, so an array is never served for other vectors."""

    uri: str
    recipe: Recipe
    slides: Mapping[str, SlideRecord]

    def made_by(self, method: str, code: str) -> "Derived":
        """The arrays of one method, as one version of its code computes them."""
        return replace(self, uri=f"{self.uri}/{method}/{code}")

    def get(self, key: str, slide_ids: Iterable[str]) -> NDArray[Any] | None:
        content = read_file(self._file(key, slide_ids))
        return None if content is None else np.load(io.BytesIO(content), allow_pickle=False)

    def put(self, key: str, slide_ids: Iterable[str], array: NDArray[Any]) -> None:
        content = io.BytesIO()
        np.save(content, array, allow_pickle=False)
        write_file(self._file(key, slide_ids), content.getvalue())

    def remove_outdated(self, age: timedelta) -> int:
        """Keep each method's last written version, and any written within `age`. Bytes freed."""
        root, versions = filesystem(self.uri)[1], defaultdict(list)
        for file in list_files(self.uri):
            versions[file.path.removeprefix(root).rpartition("/")[0]].append(file)
        written = {folder: max(file.mtime for file in files) for folder, files in versions.items()}
        # Arrays outside any method's folder name no code, so nothing reads them.
        latest = {f.rpartition("/")[0]: f for f in sorted(written, key=written.__getitem__) if f}
        freed = 0
        for folder in written.keys() - latest.values():
            if datetime.now(UTC) - written[folder] >= age:
                for file in versions[folder]:
                    remove_file(f"{self.uri}{folder}/{file.base_name}")
                    freed += file.size
        return freed

    def _file(self, key: str, slide_ids: Iterable[str]) -> str:
        records = (self.slides[slide_id] for slide_id in sorted(slide_ids))
        content = [(r.slide_id, r.digest, r.stamp, r.tiles) for r in records]
        return f"{self.uri}/{short_hash(key, self.recipe.model_dump_json(), content)}.npy"
