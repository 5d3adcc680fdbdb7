"""Deciding which tiles of a slide to embed, before any of them is read."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.grid import lay_grid, reading_order
from eigenslide.pipelines.slides.overview import read_overview
from eigenslide.pipelines.slides.regions import LEAST_REGION_SHARE, draw_regions, read_regions
from eigenslide.pipelines.slides.slide import Slide
from eigenslide.pipelines.slides.stain import StainEstimate, estimate_stain, sample_positions
from eigenslide.pipelines.slides.thumbnail import draw_thumbnail
from eigenslide.pipelines.slides.tissue import LEAST_TISSUE_SHARE, MOST_INK_SHARE, find_tissue
from eigenslide.store.errors import SlideError
from eigenslide.store.recipe import Tiling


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

    kept = (tissue >= LEAST_TISSUE_SHARE) & (ink <= MOST_INK_SHARE)
    # Unreadable tiles stay in the plan, so that they are counted as lost and not taken for glass.
    kept |= overview.unreadable | (tiling.tissue == "all")
    if polygons:
        inside = overview.shares(draw_regions(polygons, grid, overview)) >= LEAST_REGION_SHARE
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
