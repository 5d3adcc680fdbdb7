"""The file name endings of slides and images, and whether to believe a stated pixel size."""

import math
from typing import NamedTuple

from eigenslide.core.errors import SlideError

SLIDE_SUFFIXES = (
    ".avs",
    ".bif",
    ".btf",
    ".czi",
    ".dcm",
    ".mrxs",
    ".ndpi",
    ".qptiff",
    ".scn",
    ".svs",
    ".svslide",
    ".tf2",
    ".tf8",
    ".tif",
    ".tiff",
    ".vms",
    ".vmu",
)

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
"""Pre-cut tiles and regions. A TIFF may be either an image or a slide."""

PICTURE_SUFFIXES = (*SLIDE_SUFFIXES, *IMAGE_SUFFIXES)

OVERRIDE_HINT = "pass --slide-mpp or add an mpp column to the manifest"

# From a 100× objective to just under the 600 dpi that office software writes.
_FINEST_MPP, _COARSEST_MPP = 0.07, 40.0
# Pixel size times objective power is near 10 µm, give or take the scanner's camera and adapter.
_MIN_SENSOR_UM, _MAX_SENSOR_UM = 2.5, 40.0


class StatedScale(NamedTuple):
    """What a file says of itself, in µm per level-0 pixel."""

    mpp_x: float | None = None
    mpp_y: float | None = None
    magnification: float | None = None


def positive_number(text: object) -> float | None:
    """A metadata field's value, or None. Some scanners write a decimal comma."""
    try:
        number = float(str(text).replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def trusted_mpp(
    name: str, stated: StatedScale, override: float | None, fallback: float | None
) -> float:
    """The override, or else the file's pixel size if it is plausible, or else the fallback."""
    if override is not None:
        if positive_number(override) is None:
            raise SlideError(
                f"slide {name!r} was given a pixel size of {override}; give one over 0"
            )
        return override
    mpp, mpp_y, power = stated
    if mpp is None:
        doubt = ""
    elif not _FINEST_MPP <= mpp <= _COARSEST_MPP:
        doubt = f" (it claims {mpp:.4g} µm/px, which no slide scanner gives)"
    elif power and not _MIN_SENSOR_UM <= mpp * power <= _MAX_SENSOR_UM:
        doubt = f" (it claims {mpp:.4g} µm/px, which contradicts its {power:g}× objective)"
    elif mpp_y and not math.isclose(mpp, mpp_y, rel_tol=0.03):
        doubt = f" (it claims {mpp:.4g} µm/px across but {mpp_y:.4g} down)"
    else:
        return mpp
    if fallback:
        return fallback
    raise SlideError(f"slide {name!r} has no pixel size{doubt}; {OVERRIDE_HINT}")
