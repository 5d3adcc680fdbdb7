"""The encoder actor's work: decoding ahead of the encoder, and staging the rows."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.embedding.work import (
    CRASHED,
    Attempts,
    Part,
    Piece,
    Read,
    Receipt,
    Target,
    TileRun,
    Unit,
    blame,
    check_losses,
    failed,
)
from eigenslide.pipelines.encoders import Encoder, load_encoder
from eigenslide.pipelines.slides.tiles import TileBatch
from eigenslide.store.feature_set import Staged
from eigenslide.store.layout import Tiles, storable

FEWEST_CHUNK_TILES = 64
MOST_CHUNK_VALUES = 2**24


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


class Encoded:
    """One run's vectors, filled in as its tiles arrive. Its slide is open only while it is read."""

    def __init__(self, run: TileRun, widths: Sequence[int]) -> None:
        self.vectors = [np.empty((len(run), width), np.float32) for width in widths]
        self.arrived = np.zeros(len(run), bool)
        self.error: Exception | None = None
        self._run, self._unread = run, len(run)
        self._lock, self._open = threading.Lock(), ExitStack()
        self._read: Read | None = None

    def read(self, start: int, stop: int, sizes: Sequence[int]) -> list[TileBatch]:
        try:
            with self._lock:
                if self.error:
                    return []
                self._read = self._read or self._open.enter_context(self._run.opened(sizes))
            return list(self._read(start, stop))
        except Exception as error:
            self.error = error
            return []
        finally:
            with self._lock:
                self._unread -= stop - start
                if not self._unread:
                    self._open.close()


Span = tuple[Encoded, int, int]


class Streamer:
    """Holds at most one chunk of pixels for each reading thread, whatever the slides' size."""

    def __init__(self, encoders: Sequence[tuple[Encoder, int, int]], *, threads: int) -> None:
        """Each encoder comes with the side of its input and the width of its output."""
        self._encoders = encoders
        self._sizes = sorted({input_px for _, input_px, _ in encoders})
        wanted = max(FEWEST_CHUNK_TILES, *(e.batch_size for e, _, _ in encoders))
        widest = max(width for _, _, width in encoders)
        self._chunk_tiles = max(1, min(wanted, MOST_CHUNK_VALUES // widest))
        self._lanes = ThreadPoolExecutor(max(encoder.lanes for encoder, _, _ in encoders))
        self._readers = ThreadPoolExecutor(threads + 1)

    def encode(self, runs: Sequence[TileRun], clock: Clock) -> list[Encoded]:
        results = [Encoded(run, [width for _, _, width in self._encoders]) for run in runs]
        chunks = _chunks(results, self._chunk_tiles)
        list(self._readers.map(lambda chunk: self._encode_chunk(chunk, clock), chunks))
        return results

    def _encode_chunk(self, chunk: Sequence[Span], clock: Clock) -> None:
        with clock.timing("reading"):
            batches = [
                (result, start + batch.index, batch)
                for result, start, stop in chunk
                for batch in result.read(start, stop, self._sizes)
                if len(batch.index)
            ]
        if not batches:
            return
        edges = np.cumsum([len(places) for _, places, _ in batches])[:-1]
        for target, (encoder, input_px, _) in enumerate(self._encoders):
            pixels = np.concatenate([batch.pixels[input_px] for _, _, batch in batches])
            vectors = np.split(self._on_lanes(encoder, pixels, clock), edges)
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


def _chunks(results: Sequence[Encoded], chunk_tiles: int) -> Iterator[list[Span]]:
    """Spans that add up to full chunks across the ends of slides."""
    chunk: list[Span] = []
    room = chunk_tiles
    for result in results:
        start, tiles = 0, len(result.arrived)
        while start < tiles:
            stop = min(start + room, tiles)
            chunk.append((result, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield chunk
                chunk, room = [], chunk_tiles
    if chunk:
        yield chunk


class Worker:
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
        specs = [target.encoder for target in targets]
        encoders = [
            load_encoder(spec, device=device, precision=precision, threads=threads)
            for spec in specs
        ]
        self._backends = [encoder.backend for encoder in encoders]
        self._streamer = Streamer(
            [
                (e, spec.encoding.input_px, spec.width)
                for e, spec in zip(encoders, specs, strict=True)
            ],
            threads=threads,
        )

    def embed(self, unit: Unit) -> Receipt:
        receipt, clock = Receipt(settled=list(unit.settled)), Clock()
        if unit.pieces:
            self._attempts.run(
                {f"encode {piece.first} {piece.record.slide_id}": piece for piece in unit.pieces},
                lambda pieces: self._embed(pieces, receipt, clock),
                give_up=lambda piece: receipt.settled.append(failed(piece.record, CRASHED)),
            )
        receipt.seconds.update({**clock.seconds, "planning": unit.planning_s})
        receipt.first_tile_at = clock.first_tile_at
        return receipt

    def _embed(self, pieces: Sequence[Piece], receipt: Receipt, clock: Clock) -> None:
        results = self._streamer.encode([piece.run for piece in pieces], clock)
        whole = []
        with clock.timing("writing"):
            for piece, result in zip(pieces, results, strict=True):
                try:
                    tiles = self._tiles(piece, result)
                except Exception as error:
                    receipt.settled.append(blame(piece.record, error))
                    continue
                if piece.is_whole:
                    whole.append(tiles)
                else:
                    staged = self._stage([tiles])
                    receipt.parts.append(
                        Part(piece.first, len(piece.run), piece.record.tiles, staged)
                    )
            if whole:
                receipt.whole.append(self._stage(whole))

    def _tiles(self, piece: Piece, result: Encoded) -> list[Tiles]:
        """The piece's rows for each target."""
        if result.error:
            raise result.error
        kept, run = np.flatnonzero(result.arrived), piece.run
        counts = {"tiles": len(kept), "tiles_lost": piece.record.tiles - len(kept)}
        record = piece.record.model_copy(update=counts)
        if piece.is_whole:
            check_losses(record)
        files = [PurePath(run.files[index]).name for index in kept.tolist()] if run.files else None
        return [
            Tiles(
                record.model_copy(update={"backend": backend}),
                storable(vectors[kept], target.features.recipe),
                run.coords[kept],
                piece.first + kept,
                files,
            )
            for target, backend, vectors in zip(
                self._targets, self._backends, result.vectors, strict=True
            )
        ]

    def _stage(self, slides: Sequence[Sequence[Tiles]]) -> list[Staged]:
        return [
            target.features.stage([tiles[number] for tiles in slides])
            for number, target in enumerate(self._targets)
        ]
