"""From chunks of slides to rows: decoding ahead of the encoders, and staging what they give.

`SlideEncoder` serves both the Ray actors, through `Worker`, and the server's slide jobs.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.embedding.work import (
    CRASHED,
    Attempts,
    BatchResult,
    Read,
    SlideChunk,
    StagedChunk,
    Target,
    WorkBatch,
    checked_slide,
    classify_failure,
)
from eigenslide.pipelines.encoders import Encoder, load_encoder
from eigenslide.pipelines.encoders.resolve import EncoderSpec
from eigenslide.pipelines.slides.tiles import TileBatch
from eigenslide.store.feature_set import Staged
from eigenslide.store.layout import Tiles, storable
from eigenslide.store.recipe import Recipe

_MIN_BLOCK_TILES = 64
_MAX_BLOCK_VALUES = 2**24


@dataclass
class Clock:
    """Seconds spent in each step, summed over threads."""

    seconds: Counter[str] = field(default_factory=Counter)
    first_tile_at: float | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        with self._lock:
            self.seconds.update({step: time.perf_counter() - started})


class EncodedChunk:
    """A chunk's vectors, filled in as its tiles arrive. Its slide is open only while it is read."""

    def __init__(self, chunk: SlideChunk, recipes: Sequence[Recipe]) -> None:
        tiles = len(chunk.run)
        self.vectors = [np.empty((tiles, recipe.width), np.float32) for recipe in recipes]
        self.arrived = np.zeros(tiles, bool)
        self._chunk, self._recipes, self._unread = chunk, recipes, tiles
        self._lock, self._open = threading.Lock(), ExitStack()
        self._read: Read | None = None
        self._error: Exception | None = None

    def rows(self) -> list[Tiles]:
        """For each recipe, without the tiles that were lost. Raises what reading raised."""
        if self._error:
            raise self._error
        chunk, run, kept = self._chunk, self._chunk.run, np.flatnonzero(self.arrived)
        counts = {"tiles": len(kept), "tiles_lost": chunk.record.tiles - len(kept)}
        record = chunk.record.model_copy(update=counts)
        files = [PurePath(run.files[index]).name for index in kept.tolist()] if run.files else None
        coords, numbers = run.coords[kept], chunk.first + kept
        return [
            Tiles(record, storable(vectors[kept], recipe), coords, numbers, files)
            for recipe, vectors in zip(self._recipes, self.vectors, strict=True)
        ]

    def read(self, start: int, stop: int, sizes: Sequence[int]) -> list[TileBatch]:
        try:
            with self._lock:
                if self._error:
                    return []
                self._read = self._read or self._open.enter_context(self._chunk.run.opened(sizes))
            return list(self._read(start, stop))
        except Exception as error:
            self._error = error
            return []
        finally:
            with self._lock:
                self._unread -= stop - start
                if not self._unread:
                    self._open.close()


Span = tuple[EncodedChunk, int, int]


class SlideEncoder:
    """Runs several encoders on tiles that are decoded once.

    It holds at most one block of pixels for each reading thread, whatever the slides' size.
    """

    def __init__(
        self,
        encoders: Sequence[tuple[EncoderSpec, Recipe]],
        *,
        device: Literal["cpu", "cuda"],
        precision: Literal["auto", "fp32"],
        threads: int,
    ) -> None:
        self._recipes = [recipe for _, recipe in encoders]
        self._input_px = [spec.encoding.input_px for spec, _ in encoders]
        self._sizes = sorted(set(self._input_px))
        self._encoders = [
            load_encoder(spec, device=device, precision=precision, threads=threads)
            for spec, _ in encoders
        ]
        self.backends = [encoder.backend for encoder in self._encoders]
        wanted = max(_MIN_BLOCK_TILES, *(encoder.batch_size for encoder in self._encoders))
        widest = max(recipe.width for recipe in self._recipes)
        self._block_tiles = max(1, min(wanted, _MAX_BLOCK_VALUES // widest))
        self._lanes = ThreadPoolExecutor(max(encoder.lanes for encoder in self._encoders))
        self._readers = ThreadPoolExecutor(threads + 1)

    def encode(self, chunks: Sequence[SlideChunk], clock: Clock) -> list[EncodedChunk]:
        results = [EncodedChunk(chunk, self._recipes) for chunk in chunks]
        blocks = _blocks(results, self._block_tiles)
        list(self._readers.map(lambda block: self._encode_block(block, clock), blocks))
        return results

    def _encode_block(self, block: Sequence[Span], clock: Clock) -> None:
        with clock.timing("reading"):
            batches = [
                (result, start + batch.index, batch)
                for result, start, stop in block
                for batch in result.read(start, stop, self._sizes)
                if len(batch.index)
            ]
        if not batches:
            return
        edges = np.cumsum([len(places) for _, places, _ in batches])[:-1]
        for target, input_px in enumerate(self._input_px):
            pixels = np.concatenate([batch.pixels[input_px] for _, _, batch in batches])
            vectors = np.split(self._on_lanes(self._encoders[target], pixels, clock), edges)
            for (result, places, _), rows in zip(batches, vectors, strict=True):
                result.vectors[target][places] = rows
                result.arrived[places] = True

    def _on_lanes(
        self, encoder: Encoder, pixels: NDArray[np.uint8], clock: Clock
    ) -> NDArray[np.float32]:
        def encode(start: int) -> NDArray[np.float32]:
            with clock.timing("encoding"):
                vectors = encoder.encode(pixels[start : start + step])
            clock.first_tile_at = clock.first_tile_at or time.time()
            return vectors

        step = encoder.batch_size
        return np.concatenate(list(self._lanes.map(encode, range(0, len(pixels), step))))


def _blocks(results: Sequence[EncodedChunk], block_tiles: int) -> Iterator[list[Span]]:
    """Spans that add up to full blocks across the ends of slides."""
    block: list[Span] = []
    room = block_tiles
    for result in results:
        start, tiles = 0, len(result.arrived)
        while start < tiles:
            stop = min(start + room, tiles)
            block.append((result, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield block
                block, room = [], block_tiles
    if block:
        yield block


class Worker:
    """An encoder actor's work: a batch in, staged rows out."""

    def __init__(
        self,
        targets: Sequence[Target],
        attempts: Attempts,
        *,
        device: Literal["cpu", "cuda"],
        precision: Literal["auto", "fp32"],
        threads: int,
    ) -> None:
        self._targets, self._attempts = targets, attempts
        encoders = [(target.encoder, target.features.recipe) for target in targets]
        self._encoder = SlideEncoder(encoders, device=device, precision=precision, threads=threads)

    def embed(self, batch: WorkBatch) -> BatchResult:
        result, clock = BatchResult(without_rows=list(batch.without_rows)), Clock()
        if batch.chunks:
            self._attempts.run(
                {f"encode {chunk.first} {chunk.record.slide_id}": chunk for chunk in batch.chunks},
                lambda chunks: self._embed(chunks, result, clock),
                give_up=lambda chunk: result.without_rows.append(chunk.record.as_failed(CRASHED)),
            )
        result.seconds.update({**clock.seconds, "planning": batch.planning_s})
        result.first_tile_at = clock.first_tile_at
        return result

    def _embed(self, chunks: Sequence[SlideChunk], result: BatchResult, clock: Clock) -> None:
        all_encoded, whole = self._encoder.encode(chunks, clock), []
        with clock.timing("writing"):
            for chunk, encoded in zip(chunks, all_encoded, strict=True):
                try:
                    rows = encoded.rows()
                    if chunk.is_whole:
                        checked_slide([rows[0].record])
                except Exception as error:
                    result.without_rows.append(classify_failure(chunk.record, error))
                    continue
                if chunk.is_whole:
                    whole.append(rows)
                else:
                    staged = self._stage([rows])
                    result.parts.append(
                        StagedChunk(chunk.first, len(chunk.run), chunk.record.tiles, staged)
                    )
            if whole:
                result.whole.append(self._stage(whole))

    def _stage(self, slides: Sequence[Sequence[Tiles]]) -> list[Staged]:
        """`slides` holds each slide's rows for every target."""
        staged = []
        for number, target in enumerate(self._targets):
            backend = {"backend": self._encoder.backends[number]}
            own = (rows[number] for rows in slides)
            runs = [replace(run, record=run.record.model_copy(update=backend)) for run in own]
            staged.append(target.features.stage(runs))
        return staged
