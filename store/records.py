"""What the store knows about a slide, and what it gives back for a patient."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from eigenslide.store.recipe import Frozen


class SlideRecord(Frozen):
    """One slide's outcome in one feature set."""

    slide_id: str
    patient_id: str
    patient_corrected: bool = False
    """The patient was set in the store, and outranks what the source's name or manifest says."""
    state: Literal["done", "no tissue", "failed"] = "done"
    reason: str = ""
    source: str = ""
    stamp: str = ""
    """Changes whenever the source may have: its size, its time and the overrides applied to it."""
    digest: str = ""
    """A hash of the source's content. Two slides with one digest are copies."""
    tiles: int = 0
    tiles_lost: int = 0
    tile_level0: float | None = None
    """A tile's side in level-0 pixels. None when the coordinates are not places on a slide."""
    mpp: float | None = None
    mpp_filled_in: bool = False
    """The file gave no usable pixel size, and `--slide-mpp` stood in."""
    size_level0: tuple[int, int] | None = None
    origin_level0: tuple[int, int] = (0, 0)
    """The corner of the scanned area, from which QuPath counts."""
    quality: dict[str, float] = {}
    backend: str = ""


@dataclass(frozen=True)
class Bag:
    """All tiles of one patient or slide, ordered by slide and then by tile."""

    features: NDArray[np.floating]
    """(N, D). Half precision, single for tile probabilities, or uint8 for pixels."""
    coords: NDArray[np.int32]
    """(N, 2): x and y of each top-left corner, in level-0 pixels."""
    slide_ids: tuple[str, ...]
    slide_index: NDArray[np.int32]
    """(N,): each tile's place in `slide_ids`."""

    def __len__(self) -> int:
        return len(self.features)


class Failure(Frozen):
    slide_id: str
    reason: str


class IngestReport(Frozen):
    """What `embed` or `import` did."""

    features: list[str]
    slides_done: int = 0
    slides_skipped: int = 0
    tiles: int = 0
    no_tissue: list[str] = []
    failures: list[Failure] = []
    erased: list[str] = []
    """The slides that were left out because a purge erased them or their patient."""
