import cv2
import numpy as np

from eigenslide.pipelines.embedding import worker
from eigenslide.pipelines.embedding.work import FileRun, SlideChunk
from eigenslide.pipelines.embedding.worker import Clock, SlideEncoder
from eigenslide.pipelines.encoders.resolve import resolve_encoder
from eigenslide.store import Recipe, SlideRecord


def test_small_slides_fill_the_encoders_batches_and_a_lost_tile_moves_no_other(
    tmp_path, monkeypatch
):
    class FirstPixel:
        batch_size, lanes, backend, sizes = 32, 2, "test", []

        def encode(self, pixels):
            self.sizes.append(len(pixels))
            return pixels[:, 0, 0, :1].astype(np.float32)

    for shade in range(160):
        cv2.imwrite(str(tmp_path / f"{shade}.png"), np.full((16, 16, 3), shade, np.uint8))
    (tmp_path / "7.png").write_bytes(b"damaged")
    files = [str(tmp_path / f"{shade}.png") for shade in range(160)]
    record = SlideRecord(slide_id="s", patient_id="p", tiles=5)
    chunks = [
        SlideChunk(record, FileRun(files[start : start + 5], np.zeros((5, 2), np.int32), None))
        for start in range(0, 160, 5)
    ]
    monkeypatch.setattr(worker, "load_encoder", lambda *_, **__: FirstPixel())
    encoders = [(resolve_encoder("pixels", tile_px=16), Recipe(width=1))]
    encoder = SlideEncoder(encoders, device="cpu", precision="auto", threads=2)

    rows = [each.rows()[0] for each in encoder.encode(chunks, Clock())]
    assert sorted(FirstPixel.sizes) == [31, 32, 32, 32, 32]
    shades = np.concatenate([tiles.vectors for tiles in rows]).ravel()
    assert shades.tolist() == [shade for shade in range(160) if shade != 7]
    assert (rows[1].numbers.tolist(), rows[1].record.tiles_lost) == ([0, 1, 3, 4], 1)
