"""The encoder actor's work: a unit in, staged rows out."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal

import numpy as np

from eigenslide.pipelines.embedding.attempts import CRASHED, Attempts
from eigenslide.pipelines.embedding.blame import blame
from eigenslide.pipelines.embedding.streaming import Clock, Encoded, Streamer
from eigenslide.pipelines.embedding.work import (
    Part,
    Piece,
    Receipt,
    Target,
    Unit,
    check_losses,
    failed,
)
from eigenslide.pipelines.encoders import load_encoder
from eigenslide.store.feature_set import Staged
from eigenslide.store.layout import Tiles, storable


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
