"""How CLAM, TRIDENT and STAMP lay out a slide's features and say how they were made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from eigenslide.store.errors import SlideError
from eigenslide.store.exchange.hdf5 import number, present, text
from eigenslide.store.exchange.settings import LayoutName
from eigenslide.store.recipe import Recipe
from eigenslide.store.records import SlideRecord

_MPP_AT_1X = 10


@dataclass(frozen=True)
class Facts:
    """What a file's attributes say."""

    made_with: dict[str, Any] = field(default_factory=dict)
    """What must be the same throughout a feature set."""
    tile_level0: float | None = None
    size_level0: tuple[int, int] | None = None


@dataclass(frozen=True)
class Layout:
    name: LayoutName
    array: str
    dtype: type[np.floating]
    folder: str
    table_columns: tuple[str, str]
    listed_suffix: str
    """What follows a slide's name in the tool's table."""
    describe: Callable[[h5py.File], Facts]
    annotate: Callable[[h5py.File, SlideRecord, Recipe], None]


def layout_of(file: h5py.File) -> Layout:
    if "feats" in file:
        return LAYOUTS["stamp"]
    if "features" not in file:
        raise SlideError("its file holds no features; extract them first")
    names = {*file["features"].attrs, *(file["coords"].attrs if "coords" in file else ())}
    is_trident = names & {"encoder", "patch_size_level0", "target_magnification"}
    return LAYOUTS["trident" if is_trident else "clam"]


def encoder_of(recipe: Recipe) -> str:
    return recipe.encoding.name if recipe.encoding else _imported(recipe, "encoder") or "unknown"


def tile_um_of(recipe: Recipe) -> float | None:
    return recipe.tiling.tile_um if recipe.tiling else number(recipe.imported or {}, "tile_um")


def _tile_px(recipe: Recipe) -> int | None:
    return recipe.tiling.tile_px if recipe.tiling else _whole(_imported(recipe, "tile_px"))


def _imported(recipe: Recipe, name: str) -> str | None:
    return (recipe.imported or {}).get(name)


def _whole(value: float | str | None) -> int | None:
    return None if value is None else round(float(value))


def _describe_clam(file: h5py.File) -> Facts:
    """Only the files in `patches` have these attributes."""
    attributes = file["coords"].attrs if "coords" in file else {}
    side, factor = number(attributes, "patch_size"), number(attributes, "downsample") or 1
    size = np.ravel(attributes.get("level_dim", ())) * factor
    return Facts(
        present(tile_px=side),
        side and side * factor,
        (round(size[0]), round(size[1])) if len(size) == 2 else None,
    )


def _annotate_clam(file: h5py.File, slide: SlideRecord, recipe: Recipe) -> None:
    if slide.tile_level0:
        file["coords"].attrs.update(
            patch_size=round(slide.tile_level0), patch_level=0, downsample=[1.0, 1.0]
        )


def _describe_trident(file: h5py.File) -> Facts:
    attributes = file["coords"].attrs if "coords" in file else {}
    width, height = number(attributes, "level0_width"), number(attributes, "level0_height")
    made_with = present(
        encoder=text(file["features"].attrs, "encoder"),
        tile_px=number(attributes, "patch_size"),
        magnification=number(attributes, "target_magnification"),
        overlap_px=number(attributes, "overlap"),
    )
    size = (round(width), round(height)) if width and height else None
    return Facts(made_with, number(attributes, "patch_size_level0"), size)


def _annotate_trident(file: h5py.File, slide: SlideRecord, recipe: Recipe) -> None:
    tile_px, side = _tile_px(recipe), slide.tile_level0
    target = number(recipe.imported or {}, "magnification")
    if not target and tile_px and (tile_um := tile_um_of(recipe)):
        target = _MPP_AT_1X * tile_px / tile_um
    width, height = slide.size_level0 or (None, None)
    file["features"].attrs["encoder"] = encoder_of(recipe)
    file["coords"].attrs.update(
        present(
            patch_size=tile_px or _whole(side),
            patch_size_level0=_whole(side),
            level0_magnification=target * side / tile_px if target and side and tile_px else None,
            target_magnification=target,
            overlap=_whole(_imported(recipe, "overlap_px")) or 0,
            level0_width=width,
            level0_height=height,
        )
    )


def _describe_stamp(file: h5py.File) -> Facts:
    if (kind := text(file.attrs, "feat_type")) not in (None, "tile"):
        raise SlideError(f"its file holds {kind} features; import the tiles' features")
    if text(file.attrs, "unit") != "um":
        raise SlideError("its file doesn't say that its unit is 'um'; use STAMP 2 or later")
    made_with = present(
        encoder=text(file.attrs, "extractor"),
        tile_um=number(file.attrs, "tile_size_um") or number(file.attrs, "tile_size"),
        tile_px=number(file.attrs, "tile_size_px"),
    )
    return Facts(made_with)


def _annotate_stamp(file: h5py.File, slide: SlideRecord, recipe: Recipe) -> None:
    measured = slide.tile_level0 * slide.mpp if slide.tile_level0 and slide.mpp else None
    file.attrs.update(
        present(
            extractor=encoder_of(recipe),
            unit="um",
            tile_size_um=tile_um_of(recipe) or measured,
            tile_size_px=_tile_px(recipe),
            feat_type="tile",
        )
    )


_CASES = ("case_id", "slide_id")
LAYOUTS: dict[LayoutName, Layout] = {
    "clam": Layout(
        "clam", "features", np.float32, "h5_files", _CASES, "", _describe_clam, _annotate_clam
    ),
    "trident": Layout(
        "trident",
        "features",
        np.float32,
        "features_{encoder}",
        _CASES,
        "",
        _describe_trident,
        _annotate_trident,
    ),
    "stamp": Layout(
        "stamp",
        "feats",
        np.float16,
        "{encoder}",
        ("PATIENT", "FILENAME"),
        ".h5",
        _describe_stamp,
        _annotate_stamp,
    ),
}
