"""Planning which tiles of a slide to embed, and reading them or pre-cut tiles in batches."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from eigenslide.core.errors import SlideError
from eigenslide.core.locations import filesystem, is_remote
from eigenslide.pipelines.slides.grid import Grid, lay_grid, read_overview, reading_order
from eigenslide.pipelines.slides.reader import MAX_DECODED_PX, Pixels, decode_image, resample
from eigenslide.pipelines.slides.remote import storage_failure
from eigenslide.pipelines.slides.slide import Slide
from eigenslide.pipelines.slides.stain import StainEstimate, estimate_stain, sample_positions
from eigenslide.pipelines.slides.tissue import (
    MAX_INK_SHARE,
    MIN_REGION_SHARE,
    MIN_TISSUE_SHARE,
    draw_regions,
    draw_thumbnail,
    find_tissue,
    read_regions,
)
from eigenslide.store.recipe import Tiling

_MAX_BATCH_TILES = 256
_MAX_BATCH_PX = _MAX_BATCH_TILES * 256**2

_REQUESTS_IN_FLIGHT = 16


@dataclass(frozen=True, eq=False)
class TilePlan:
    """Everything that reading needs beside the slide. It travels between processes."""

    coords: NDArray[np.int32]
    """(N, 2): x and y of each top-left corner in level-0 pixels. Any run is cheap to read."""
    tile_level0: float
    tile_px: int
    stain: StainEstimate | None
    quality: dict[str, float]
    thumbnail: bytes = field(repr=False)

    def __len__(self) -> int:
        return len(self.coords)

    def part(self, start: int, stop: int) -> Self:
        return replace(self, coords=self.coords[start:stop], thumbnail=b"")


@dataclass(frozen=True, eq=False)
class TileBatch:
    index: NDArray[np.intp]
    """(n,): ascending positions in the plan's coordinates or the list of files. Never empty."""
    pixels: dict[int, Pixels]
    """For each size, (n, size, size, 3)."""


def plan_tiles(slide: Slide, tiling: Tiling, *, regions_uri: str | None = None) -> TilePlan:
    """Find the tiles that hold tissue, inside the regions if any. A blank slide has none."""
    if tiling.annotated_regions and regions_uri is None:
        raise SlideError(
            f"slide {slide.uri!r} has no regions, and the recipe embeds only annotated regions; "
            "give it a GeoJSON file"
        )
    grid = lay_grid(slide, tiling)
    polygons = read_regions(regions_uri) if regions_uri else None
    overview = read_overview(grid)
    masks = find_tissue(overview.pixels)
    tissue, ink = overview.shares(masks.tissue), overview.shares(masks.ink)

    kept = (tissue >= MIN_TISSUE_SHARE) & (ink <= MAX_INK_SHARE)
    # Unreadable tiles stay in the plan, so that they are counted as lost and not taken for glass.
    kept |= overview.unreadable | (tiling.tissue == "all")
    if polygons:
        inside = overview.shares(draw_regions(polygons, grid, overview)) >= MIN_REGION_SHARE
        if not inside.any():
            raise SlideError(
                f"regions {regions_uri!r} cover no tile of slide {slide.uri!r}; check that they "
                "were drawn on it, and are in full-resolution pixels"
            )
        kept &= inside

    xs, ys = grid.corners_level0()
    rows, columns = reading_order(kept)
    coords = np.column_stack([xs[columns], ys[rows]])
    tile_mm2 = (grid.step_level0 * slide.mpp / 1000) ** 2
    quality = {
        "tissue_mm2": float(tissue.sum() * tile_mm2),
        "tissue_share": float(tissue.mean()),
        "ink_mm2": float(ink.sum() * tile_mm2),
        "tile_tissue_share": float(tissue[kept].mean()) if len(coords) else 0.0,
        "enlargement": tiling.tile_px / grid.side_level0,
    }
    stain = None
    if tiling.stain != "none":
        sample = grid.read(coords[sample_positions(len(coords))])
        stain = estimate_stain(tiling.stain, (tile for _, tile in sample))
        quality["stain_normalised"] = float(stain is not None)
    thumbnail = draw_thumbnail(overview, kept=kept, ink=masks.ink)
    return TilePlan(coords, float(grid.side_level0), tiling.tile_px, stain, quality, thumbnail)


def read_tiles(slide: Slide, plan: TilePlan, *, sizes: Sequence[int]) -> Iterator[TileBatch]:
    """Tiles that touch corrupt data are left out. A failure of the storage raises `SlideError`."""
    grid = Grid.of(slide, side_level0=round(plan.tile_level0), tile_px=plan.tile_px)
    return _batches(len(plan), lambda run: grid.read(plan.coords[run]), plan.stain, sizes=sizes)


def estimate_file_stain(uris: Sequence[str], tiling: Tiling) -> StainEstimate | None:
    """The stain of the slide that these tiles came from, or None if the recipe leaves it alone."""
    if tiling.stain == "none":
        return None
    ordered = sorted(uris)
    sample = [ordered[position] for position in sample_positions(len(ordered))]
    return estimate_stain(tiling.stain, (image for _, image in _read_images(sample)))


def read_tile_files(
    uris: Sequence[str], stain: StainEstimate | None, *, sizes: Sequence[int]
) -> Iterator[TileBatch]:
    """Missing and corrupt files are left out. A failure of the storage raises `SlideError`."""
    return _batches(len(uris), lambda run: _read_images(uris[run]), stain, sizes=sizes)


def _batches(
    count: int,
    read: Callable[[slice], Iterable[tuple[int, Pixels]]],
    stain: StainEstimate | None,
    *,
    sizes: Sequence[int],
) -> Iterator[TileBatch]:
    """Filter and normalise `count` images. `read` numbers those of a run from the run's start."""
    batch_tiles = min(
        max(1, _MAX_BATCH_PX // sum(size**2 for size in set(sizes))), _MAX_BATCH_TILES
    )
    for start in range(0, count, batch_tiles):
        found = np.zeros(min(batch_tiles, count - start), bool)
        pixels = {size: np.empty((len(found), size, size, 3), np.uint8) for size in sizes}
        for position, image in read(slice(start, start + batch_tiles)):
            found[position] = True
            for tiles in pixels.values():
                resample(image, out=tiles[position])
        if not found.all():
            pixels = {size: tiles[found] for size, tiles in pixels.items()}
        if stain is not None:
            for tiles in pixels.values():
                stain.normalise(tiles)
        if found.any():
            yield TileBatch(start + np.flatnonzero(found), pixels)


def _read_images(uris: Sequence[str]) -> Iterator[tuple[int, Pixels]]:
    with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
        for start in range(0, len(uris), _REQUESTS_IN_FLIGHT):
            run = uris[start : start + _REQUESTS_IN_FLIGHT]
            images = pool.map(_read_image, run) if is_remote(run[0]) else map(_read_image, run)
            for position, image in enumerate(images, start):
                if image is not None:
                    yield position, image


def _read_image(uri: str) -> Pixels | None:
    system, path = filesystem(uri)
    try:
        with system.open_input_file(path) as file:
            data = file.read(min(file.size(), 4 * MAX_DECODED_PX))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise storage_failure(uri, error) from error
    try:
        return decode_image(io.BytesIO(data))
    except ValueError:
        return None
