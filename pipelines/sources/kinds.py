"""Telling slides, regions and pre-cut tiles apart, while opening very few files."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence

from eigenslide.pipelines.slides.formats import IMAGE_SUFFIXES, PICTURE_SUFFIXES, SLIDE_SUFFIXES
from eigenslide.pipelines.sources.downloads import as_if_finished, with_problems
from eigenslide.pipelines.sources.listing import each
from eigenslide.pipelines.sources.multi_file import multi_file_slides
from eigenslide.pipelines.sources.records import ABSENT, File, Found
from eigenslide.store.identifiers import without_extension
from eigenslide.store.locations import filesystem, is_remote

LARGEST_USUAL_TILE_PX = 512

_UNREADABLE_PROBES = 8
_PREVIEW = re.compile(r"([-_. ](thumb(nail)?|mask|label|macro|overview|preview))?$", re.IGNORECASE)


def largest_tile_px(tile_px: int, *, has_mpp: bool) -> int:
    """The side of the largest image that is one tile. A larger one is a region to cut up."""
    return 2 * tile_px - 1 if has_mpp else max(2 * tile_px - 1, LARGEST_USUAL_TILE_PX)


def sort_out(files: Sequence[File], ignored: dict[str, str], *, largest_px: int) -> list[Found]:
    """The slides and tiles in a sorted listing. Everything else goes to `ignored`."""
    files, problems = as_if_finished(files, ignored)
    several = multi_file_slides(files)
    claimed = {file.uri for slide in several for file in (slide.file, *slide.companions)}
    images = []
    for file in files:
        if file.uri in claimed:
            continue
        if file.uri.lower().endswith(PICTURE_SUFFIXES) or file.uri in problems:
            images.append(file)
        else:
            ignored[file.uri] = "not a known kind of slide or image"
    found = _without_previews(several + slides_or_tiles(images, largest_px=largest_px), ignored)
    return with_problems(found, problems)


def slides_or_tiles(files: Sequence[File], *, largest_px: int) -> list[Found]:
    """Decide for each file. Only plain images that are small enough to be tiles are in doubt."""
    largest_bytes = 8 * largest_px**2 + 2**20
    found = []
    alike: dict[tuple[str, str], list[File]] = defaultdict(list)
    for file in files:
        suffix = file.uri[file.uri.rfind(".") :].lower()
        if suffix in IMAGE_SUFFIXES and file.size_bytes <= largest_bytes:
            alike[file.folder, suffix].append(file)
        else:
            found.append(Found(file))
    groups = each(
        lambda group: _bisect(sorted(group, key=lambda file: file.size_bytes), largest_px),
        alike.values(),
        remote=any(is_remote(folder) for folder, _ in alike),
    )
    return found + [one for group in groups for one in group]


def _bisect(by_size: list[File], largest_px: int) -> list[Found]:
    """If a folder's smallest and largest image are of one kind, so are those between them."""
    present = [file for file in by_size if file.size_bytes > 0]
    smallest = _first_verdict(present[:_UNREADABLE_PROBES], largest_px)
    largest = (
        _first_verdict(present[: -_UNREADABLE_PROBES - 1 : -1], largest_px) if present[1:] else None
    )
    if smallest is None or largest is None or smallest == largest:
        return [Found(file, is_tile=bool(smallest or largest)) for file in by_size]
    half = len(by_size) // 2
    return _bisect(by_size[:half], largest_px) + _bisect(by_size[half:], largest_px)


def _first_verdict(files: list[File], largest_px: int) -> bool | None:
    verdicts = (_is_tile(file, largest_px) for file in files)
    return next((verdict for verdict in verdicts if verdict is not None), None)


def _is_tile(file: File, largest_px: int) -> bool | None:
    """None if the header can't be read. A TIFF that is tiled, or has levels, is a slide."""
    system, path = filesystem(file.uri)
    try:
        with io.BufferedReader(system.open_input_file(path)) as stream:
            if file.uri.lower().endswith((".tif", ".tiff")):
                from tifffile import TiffFile

                with TiffFile(stream) as tiff:
                    page = tiff.pages.first
                    is_plain = not (page.is_tiled or page.subifds or page.is_svs)
                    return is_plain and max(page.imagewidth, page.imagelength) <= largest_px
            from PIL import Image

            return max(Image.open(stream).size) <= largest_px
    except Exception:  # A damaged file can fail in any way. Its reader will say how.
        return None


def _without_previews(found: list[Found], ignored: dict[str, str]) -> list[Found]:
    """Drop the thumbnails, labels and masks that scanners and tools leave around whole slides."""
    whole = [
        one.file
        for one in found
        if not one.is_tile
        and not (one.file.size_bytes == ABSENT and one.file.uri.lower().endswith(IMAGE_SUFFIXES))
        and one.file.uri.lower().endswith(SLIDE_SUFFIXES)
    ]
    if not whole:
        return found
    stems = {without_extension(file.name): file for file in whole}
    folders = {file.folder for file in whole}
    kept = []
    for one in found:
        file = one.file
        stem = without_extension(file.name)
        slide = stems.get(base := _PREVIEW.sub("", stem, count=1))
        is_picture = one.is_tile or not file.uri.lower().endswith(SLIDE_SUFFIXES)
        if slide and (is_picture or (base != stem and file.uri.lower().endswith(IMAGE_SUFFIXES))):
            ignored[file.uri] = f"a picture of the slide {slide.name!r}"
        elif one.is_tile and file.folder in folders:
            ignored[file.uri] = "a small image among slides; keep pre-cut tiles in another folder"
        else:
            kept.append(one)
    return kept
