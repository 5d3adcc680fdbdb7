"""Every format that the direct path doesn't read: NDPI, MRXS, SCN, BIF, DICOM and others."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import cast

import cv2
import numpy as np
import openslide

from eigenslide.core.errors import SlideError
from eigenslide.pipelines.slides.formats import StatedScale, positive_number
from eigenslide.pipelines.slides.reader import Box, Level, Pixels, halve, over_white
from eigenslide.pipelines.slides.remote import local_copy

_CACHE_BYTES = 32 << 20


class OpenSlideReader:
    """One corrupt tile makes a handle fail every later read, so threads never share a handle."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._cache = openslide.OpenSlideCache(_CACHE_BYTES)
        self._idle: SimpleQueue[openslide.OpenSlide] = SimpleQueue()
        with ExitStack() as staged:
            self._path = staged.enter_context(local_copy(uri))
            handle = self._borrow()
            self._staged = staged.pop_all()
        self._idle.put(handle)

        def number(name: str) -> float | None:
            return positive_number(handle.properties.get(f"openslide.{name}"))

        self.scale = StatedScale(number("mpp-x"), number("mpp-y"), number("objective-power"))
        self.levels: Sequence[Level] = [
            Level(*size, downsample)
            for size, downsample in zip(
                handle.level_dimensions, handle.level_downsamples, strict=True
            )
        ]
        self.bounds_level0 = Box(
            int(number("bounds-x") or 0),
            int(number("bounds-y") or 0),
            int(number("bounds-width") or self.levels[0].width),
            int(number("bounds-height") or self.levels[0].height),
        )

    def read(self, level: int, boxes: Sequence[Box], halvings: int) -> Iterator[tuple[int, Pixels]]:
        downsample = self.levels[level].downsample
        for index, (x, y, width, height) in enumerate(boxes):
            corner_level0 = round(x * downsample), round(y * downsample)
            handle = self._borrow()
            try:
                rgba = np.asarray(handle.read_region(corner_level0, level, (width, height)))
            except openslide.OpenSlideError:
                handle.close()
                # If it was the storage that failed, opening fails too, and raises.
                self._idle.put(self._open())
                continue
            self._idle.put(handle)
            if cv2.extractChannel(rgba, 3).min() == 255:
                rgb = cast(Pixels, cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB))
            else:
                rgb = over_white(rgba)
            yield index, halve(rgb, halvings)

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()
        self._staged.close()

    def _borrow(self) -> openslide.OpenSlide:
        try:
            return self._idle.get_nowait()
        except Empty:
            return self._open()

    def _open(self) -> openslide.OpenSlide:
        try:
            handle = openslide.OpenSlide(self._path)
        except openslide.OpenSlideError as error:
            raise SlideError(
                f"can't open slide {self._uri!r} ({error}); check that it is a slide, and complete"
            ) from None
        handle.set_cache(self._cache)
        return handle
