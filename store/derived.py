"""Arrays computed from a bag, kept so that they are computed once."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenslide.store.layout import short_hash
from eigenslide.store.locations import read_file, write_file
from eigenslide.store.recipe import Recipe
from eigenslide.store.records import SlideRecord


@dataclass(frozen=True)
class Derived:
    """Filed by recipe and slide content, so an array is never served for other vectors."""

    uri: str
    recipe: Recipe
    slides: Mapping[str, SlideRecord]

    def get(self, key: str, slide_ids: Iterable[str]) -> NDArray[Any] | None:
        content = read_file(self._file(key, slide_ids))
        return None if content is None else np.load(io.BytesIO(content), allow_pickle=False)

    def put(self, key: str, slide_ids: Iterable[str], array: NDArray[Any]) -> None:
        content = io.BytesIO()
        np.save(content, array, allow_pickle=False)
        write_file(self._file(key, slide_ids), content.getvalue())

    def _file(self, key: str, slide_ids: Iterable[str]) -> str:
        records = (self.slides[slide_id] for slide_id in sorted(slide_ids))
        content = [(r.slide_id, r.digest, r.stamp, r.tiles) for r in records]
        return f"{self.uri}/{short_hash(key, self.recipe.model_dump_json(), content)}.npy"
