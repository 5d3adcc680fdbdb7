"""What travels between the driver, the planners and the encoder actors. Pixels never do."""

from collections import Counter
from dataclasses import dataclass, field

from eigenslide.pipelines.embedding.tile_runs import TileRun
from eigenslide.pipelines.encoders import EncoderSpec
from eigenslide.store.errors import SlideError
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.records import SlideRecord

MOST_LOST_SHARE = 0.05
# One damaged stored tile can touch four of ours, however small the slide is.
ALWAYS_TOLERATED_LOSS = 4


@dataclass(frozen=True)
class Target:
    """An encoder, and the feature set that its vectors go to."""

    encoder: EncoderSpec
    features: FeatureSet


@dataclass(frozen=True)
class Piece:
    """A whole slide, or a run of a large one. Its record counts the whole slide's tiles."""

    record: SlideRecord
    run: TileRun
    first: int = 0

    @property
    def is_whole(self) -> bool:
        return len(self.run) == self.record.tiles


@dataclass
class Unit:
    """One call's work for an actor: several small slides, or one piece of a large one."""

    pieces: list[Piece] = field(default_factory=list)
    settled: list[SlideRecord] = field(default_factory=list)
    """Slides that planning found blank or unusable."""
    planning_s: float = 0

    @property
    def tiles(self) -> int:
        return sum(len(piece.run) for piece in self.pieces)


@dataclass(frozen=True)
class Part:
    """The staged rows of one piece of a large slide, for each target."""

    first: int
    planned: int
    slide_tiles: int
    staged: list[Staged]


@dataclass
class Receipt:
    """An actor's answer for a unit. Failures are answers too, so that none goes unrecorded."""

    whole: list[list[Staged]] = field(default_factory=list)
    """Groups of whole slides, each staged for every target."""
    parts: list[Part] = field(default_factory=list)
    settled: list[SlideRecord] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)
    first_tile_at: float | None = None


def failed(record: SlideRecord, reason: str) -> SlideRecord:
    change = {"state": "failed", "reason": reason, "tiles": 0, "tiles_lost": 0}
    return record.model_copy(update=change)


def check_losses(record: SlideRecord) -> None:
    lost, planned = record.tiles_lost, record.tiles + record.tiles_lost
    if lost > max(ALWAYS_TOLERATED_LOSS, MOST_LOST_SHARE * planned) or lost > record.tiles:
        raise SlideError(f"{lost:,} of its {planned:,} tiles are damaged; copy or scan it again")
