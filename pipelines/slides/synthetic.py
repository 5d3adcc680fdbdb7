"""Small synthetic slides that look a little like H&E, for the demo and for tests."""

import os

import cv2
import numpy as np
import tifffile

from eigenslide.pipelines.slides.reader import Box, Pixels, halve

_WIDTH_UM, _HEIGHT_UM = 1030, 810
_LESION_UM = (448, 336)
_DEFAULT_TILE_UM = 112
_STORED_TILE_PX = 240
_GLASS, _STROMA, _FIBRE = (243, 243, 243), (232, 168, 200), (214, 128, 172)
_NUCLEUS, _LESION_NUCLEUS = (128, 84, 164), (76, 40, 122)


def write_synthetic_slide(
    path: str | os.PathLike[str], *, seed: int, planted: bool, mpp: float = 0.5
) -> list[Box]:
    """Write a JPEG pyramid in Aperio's layout. Returns the planted boxes, in level-0 pixels.

    The seed alone sets the tissue's outline and tint, so neither they nor the number of tiles
    tell whether dense, dark nuclei were planted. Another `mpp` gives the same scene.
    """
    pixels, boxes = draw_scene(seed=seed, planted=planted, mpp=mpp)
    height, width = pixels.shape[:2]
    description = (
        f"Aperio Image Library (synthetic slide from eigenslide)\r\n{width}x{height}"
        f"|AppMag = {10 / mpp:.0f}|MPP = {mpp}"
    )
    with tifffile.TiffWriter(path) as tiff:
        # Aperio's second image is a thumbnail in strips, and the levels follow it.
        for halvings, tiled in ((0, True), (3, False), (2, True), (4, True)):
            tiff.write(
                halve(pixels, halvings),
                tile=(_STORED_TILE_PX, _STORED_TILE_PX) if tiled else None,
                compression="jpeg",
                compressionargs={"level": 80},
                photometric="rgb",
                description=description,
                metadata=None,
            )
    return boxes


def draw_scene(*, seed: int, planted: bool, mpp: float) -> tuple[Pixels, list[Box]]:
    """The slide's level-0 pixels, and the planted boxes."""
    random = np.random.default_rng(seed)
    extent_um = np.array([_WIDTH_UM, _HEIGHT_UM])
    width, height = np.rint(extent_um / mpp).astype(int).tolist()

    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    ripple = sum(0.03 * np.sin(k * angles + random.uniform(0, 2 * np.pi)) for k in (2, 3, 5))
    radii_um = random.uniform((385, 280), (415, 300)) * (1 + np.reshape(ripple, (-1, 1)))
    outline_um = extent_um / 2 + radii_um * np.column_stack([np.cos(angles), np.sin(angles)])
    tint = random.uniform(-5, 5, 3)

    tissue = np.empty((height, width, 3), np.uint8)
    cv2.rectangle(tissue, (0, 0), (width, height), (_STROMA + tint).tolist(), cv2.FILLED)

    def scatter(
        count: int, box_um: Box, axes_um: tuple[float, float], colour: tuple[int, int, int]
    ) -> None:
        centres = (box_um[:2] + random.random((count, 2)) * box_um[2:]) / mpp
        axes = 2 * random.uniform(0.7, 1.3, (count, 2)) * axes_um / mpp
        turns = random.uniform(0, 180, count)
        shades = colour + tint + random.uniform(-12, 12, (count, 1))
        for *shape, shade in zip(
            *(a.tolist() for a in (centres, axes, turns, shades)), strict=True
        ):
            cv2.ellipse(tissue, tuple(shape), shade, cv2.FILLED)

    everywhere = Box(0, 0, _WIDTH_UM, _HEIGHT_UM)
    scatter(2500, everywhere, (16, 1.2), _FIBRE)
    scatter(1200, everywhere, (3.5, 2.5), _NUCLEUS)
    boxes = []
    if planted:
        x_um = _DEFAULT_TILE_UM * int(random.integers(2, 4))
        lesion = Box(x_um, 2 * _DEFAULT_TILE_UM, *_LESION_UM)
        scatter(1800, lesion, (5, 4), _LESION_NUCLEUS)
        boxes.append(Box(*(round(length / mpp) for length in lesion)))

    inside = np.zeros((height, width), np.uint8)
    cv2.fillPoly(inside, [np.rint(outline_um / mpp).astype(np.int32)], 1)
    pixels = np.empty_like(tissue)
    cv2.rectangle(pixels, (0, 0), (width, height), _GLASS, cv2.FILLED)
    cv2.copyTo(cv2.GaussianBlur(tissue, (0, 0), 0.4 / mpp), inside, pixels)
    return pixels, boxes
