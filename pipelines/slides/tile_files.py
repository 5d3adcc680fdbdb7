"""Tiles that were cut elsewhere, one to an image file."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from eigenslide.pipelines.slides.byte_ranges import storage_failure
from eigenslide.pipelines.slides.image_reader import decode_image
from eigenslide.pipelines.slides.reader import MOST_DECODED_PX, Pixels
from eigenslide.pipelines.slides.stain import StainEstimate, estimate_stain, sample_positions
from eigenslide.pipelines.slides.tiles import TileBatch, batches
from eigenslide.store.locations import filesystem, is_remote
from eigenslide.store.recipe import Tiling

_REQUESTS_IN_FLIGHT = 16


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
    return batches(len(uris), lambda run: _read_images(uris[run]), stain, sizes=sizes)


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
            data = file.read(min(file.size(), 4 * MOST_DECODED_PX))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise storage_failure(uri, error) from error
    try:
        return decode_image(io.BytesIO(data))
    except ValueError:
        return None
