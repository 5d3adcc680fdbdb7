"""A run of tiles to read, whether it lies in a slide or in image files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides import (
    StainEstimate,
    TileBatch,
    TilePlan,
    open_slide,
    read_tile_files,
    read_tiles,
)

Read = Callable[[int, int], Iterator[TileBatch]]
"""Reads the tiles from a start to a stop within the run. Indices count from that start."""


@dataclass(frozen=True)
class SlideRun:
    uri: str
    mpp: float
    plan: TilePlan
    files: None = None

    def __len__(self) -> int:
        return len(self.coords)

    @property
    def coords(self) -> NDArray[np.int32]:
        return self.plan.coords

    def part(self, start: int, stop: int) -> Self:
        return replace(self, plan=self.plan.part(start, stop))

    @contextmanager
    def opened(self, sizes: Sequence[int]) -> Iterator[Read]:
        with open_slide(self.uri, mpp=self.mpp) as slide:
            yield lambda start, stop: read_tiles(slide, self.plan.part(start, stop), sizes=sizes)


@dataclass(frozen=True)
class FileRun:
    files: Sequence[str]
    coords: NDArray[np.int32]
    stain: StainEstimate | None

    def __len__(self) -> int:
        return len(self.files)

    def part(self, start: int, stop: int) -> Self:
        return replace(self, files=self.files[start:stop], coords=self.coords[start:stop])

    @contextmanager
    def opened(self, sizes: Sequence[int]) -> Iterator[Read]:
        yield lambda start, stop: read_tile_files(self.files[start:stop], self.stain, sizes=sizes)


TileRun = SlideRun | FileRun
