"""One epoch of fine-tuning against a plain fp32 DataLoader loop, on synthetic JPEG tiles.

Both train the same blocks of the same untrained backbone, with frozen BatchNorm statistics before
them, on class-balanced batches with position and colour augmentation. Both times include building
the network; eigenslide's also includes its checkpoint. Ray's start-up is in neither.
"""

import argparse
import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision import datasets, transforms

from eigenslide.pipelines.embedding.work import FileRun
from eigenslide.pipelines.encoders import resolve_encoder
from eigenslide.pipelines.encoders.fidelity import probe_tiles
from eigenslide.training.aggregators.fitting import has_native_bf16
from eigenslide.training.finetuning.batches import (
    MAX_COLOUR_CHANGE,
    MAX_HUE_TURNS,
    MAX_SHIFT_SHARE,
    TilePool,
)
from eigenslide.training.finetuning.job import FinetuneConfig, Job
from eigenslide.training.finetuning.loop import train_fold

SIDE_PX = 224


def write_job(root: Path, *, backbone: str, tiles: int, blocks: int) -> Job:
    images, runs = probe_tiles(SIDE_PX), []
    for label in range(2):
        (root / "tiles" / str(label)).mkdir(parents=True)
        files = [f"{root}/tiles/{label}/{number}.jpg" for number in range(tiles // 2)]
        for number, file in enumerate(files):
            Image.fromarray(images[number % len(images)]).save(file, quality=90)
        runs.append(FileRun(files, np.zeros((len(files), 2), np.int32), None))
    save_file(timm.create_model(backbone, num_classes=0).state_dict(), root / "model.safetensors")
    shape = {"input_size": [3, SIDE_PX, SIDE_PX], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": backbone, "pretrained_cfg": shape}
    (root / "config.json").write_text(json.dumps(config), "utf-8")
    return Job(
        backbone=resolve_encoder(str(root)).encoding,
        config=FinetuneConfig(blocks=blocks, epochs=1, tiles_per_patient=tiles),
        pool=TilePool(runs, np.full(2, tiles // 2), np.arange(2)),
        training=np.ones((1, 2), bool),
        validation=np.zeros((1, 2), bool),
        n_classes=2,
        precision="auto",
        folder="",
    )


def plain_epoch(root: Path, job: Job, trained: set[str], device: torch.device, cores: int) -> None:
    change, shift = MAX_COLOUR_CHANGE, MAX_SHIFT_SHARE
    steps = [
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
        transforms.RandomApply([transforms.RandomRotation((90, 90))]),
        transforms.RandomCrop(SIDE_PX, int(shift * SIDE_PX), padding_mode="reflect"),
        transforms.ColorJitter(change, change, change, MAX_HUE_TURNS),
        transforms.ToTensor(),
        transforms.Normalize(job.backbone.mean, job.backbone.std),
    ]
    tiles = datasets.ImageFolder(root / "tiles", transforms.Compose(steps))
    loader = DataLoader(
        tiles,
        job.config.batch_size,
        sampler=WeightedRandomSampler(1 / np.bincount(tiles.targets)[tiles.targets], len(tiles)),
        num_workers=cores,
        multiprocessing_context="fork",
        pin_memory=device.type == "cuda",
    )
    backbone = timm.create_model(job.backbone.architecture, num_classes=0)
    backbone.load_state_dict(load_file(root / "model.safetensors"))
    for name, parameter in backbone.named_parameters():
        parameter.requires_grad_(name in trained)
    for module in backbone.modules():
        if {parameter.requires_grad for parameter in module.parameters()} == {False}:
            module.eval()
    model = torch.nn.Sequential(backbone, torch.nn.Linear(backbone.head_hidden_size, 2)).to(device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.Adam(trainable, job.config.learning_rate)
    for images, labels in loader:
        logits = model(images.to(device, non_blocking=True))
        torch.nn.functional.cross_entropy(logits, labels.to(device)).backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.get_device_module(device).synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=512)
    parser.add_argument("--large", dest="tiles", action="store_const", const=16_384)
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cores = min(len(os.sched_getaffinity(0)), 16)
    torch.set_num_threads(cores)
    torch.backends.cudnn.benchmark = True

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        os.environ["EIGENSLIDE_CACHE"] = str(root / "cache")
        job = write_job(
            root, backbone=arguments.backbone, tiles=arguments.tiles, blocks=arguments.blocks
        )
        named = job.classifier().network.backbone.named_parameters()
        trained = {name for name, parameter in named if parameter.requires_grad}
        plain_s, ours_s = [], []
        for repeat in range(arguments.repeats):
            started = time.perf_counter()
            plain_epoch(root, job, trained, device, cores)
            plain_s.append(time.perf_counter() - started)
            started, fresh = time.perf_counter(), replace(job, folder=f"{root}/run-{repeat}")
            train_fold(fresh, 0, device=device, threads=cores, on_step=int)
            ours_s.append(time.perf_counter() - started)

    print(f"{device.type}, {cores} cores, bf16 in hardware: {has_native_bf16(device)}")
    print(f"plain fp32 DataLoader loop: {arguments.tiles / min(plain_s):,.1f} tiles/s")
    print(f"eigenslide: {arguments.tiles / min(ours_s):,.1f} tiles/s")
    print(f"ratio: {min(plain_s) / min(ours_s):.2f}×")


if __name__ == "__main__":
    main()
