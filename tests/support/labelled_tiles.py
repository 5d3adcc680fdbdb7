"""Synthetic tile folders in which colour gives the label, and jobs that train on them."""

from dataclasses import replace

import cv2
import numpy as np
from tuning_cohorts import write_table

from eigenslide.pipelines.embedding.work import FileRun
from eigenslide.pipelines.encoders import resolve_encoder
from eigenslide.training.finetuning.batches import TilePool
from eigenslide.training.finetuning.job import FinetuneConfig, Job

SIDE_PX = 32


def write_tiles(folder, *, patients=16, tiles=6, tested=4):
    """Odd patients are MSI and blue. The last few are the test split."""
    rng, ids = np.random.default_rng(0), [f"p{number:02}" for number in range(patients)]
    for number, patient in enumerate(ids):
        (folder / patient).mkdir(parents=True)
        colour = (190, 90, 90) if number % 2 else (90, 90, 190)
        for tile in range(tiles):
            pixels = rng.normal(colour, 25, (SIDE_PX, SIDE_PX, 3)).clip(0, 255).astype(np.uint8)
            name = f"blk-{'ABCDEFGH'[tile] * 12}-{barcode(number)}-01Z-00-DX1.png"
            cv2.imwrite(str(folder / patient / name), pixels)
    write_table(
        folder / "patients.csv",
        patient_id=list(map(barcode, range(patients))),
        msi=["MSS", "MSI"] * (patients // 2),
        side=["left", "right", "right", "right"] * (patients // 4),
        split=["train"] * (patients - tested) + ["test"] * tested,
    )
    return folder


def barcode(number):
    return f"TCGA-AA-{number:04}"


def job_on(tiles, encoder, folder, **config):
    """One fold, in which patients 0 to 7 train and 8 to 11 choose the epoch."""
    files = [sorted(map(str, each.iterdir())) for each in sorted(tiles.glob("p??"))]
    runs = [FileRun(own, np.zeros((len(own), 2), np.int32), None) for own in files]
    patients = np.arange(len(runs))
    return Job(
        backbone=resolve_encoder(encoder).encoding.model_copy(update={"input_px": SIDE_PX}),
        config=replace(FinetuneConfig(epochs=3, batch_size=8, learning_rate=3e-3), **config),
        pool=TilePool(runs, np.array(list(map(len, runs))), patients % 2),
        training=(patients < 8)[None],
        validation=((patients >= 8) & (patients < 12))[None],
        n_classes=2,
        precision="fp32",
        folder=str(folder),
    )
