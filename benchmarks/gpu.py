"""eigenslide's torch runner against plain torch loops, from uint8 tiles to vectors in host memory.

It needs only torch and timm, and downloads nothing: the weights are random, so the cosines show
that the paths agree, not how a trained encoder bears half precision.

    python benchmarks/gpu.py [--large] [--encoder TIMM_NAME]
"""

import argparse
import copy
import importlib.util
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

TILE_PX = 224
Encode = Callable[[Any], Any]


def load(name: str) -> Any:
    """One of eigenslide's modules, without the package and its dependencies."""
    path = Path(__file__).resolve().parents[1] / "pipelines" / "encoders" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def plain(model: Any, device: str, *, half: bool) -> Encode:
    """The usual loop at its best: tiles are normalised on the device, in one thread."""
    model = copy.deepcopy(model).to(device)
    mean, std = (
        torch.tensor(model.pretrained_cfg[key], device=device).view(3, 1, 1)
        for key in ("mean", "std")
    )

    def encode(pixels: Any) -> Any:
        images = (torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255 - mean) / std
        with torch.inference_mode(), torch.autocast(device, enabled=half):
            return model(images).float().cpu().numpy()

    return encode


def tiles_per_s(encode: Encode, batch: Any, *, batches: int, lanes: int) -> float:
    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(encode, [batch] * 2 * lanes))
        started = time.perf_counter()
        list(pool.map(encode, [batch] * batches))
        return batches * len(batch) / (time.perf_counter() - started)


def compare(name: str, *, device: str, batch_size: int, batches: int, compiled: bool) -> None:
    fidelity = load("fidelity")
    model = timm.create_model(name, num_classes=0).eval()
    pixels = fidelity.probe_tiles(TILE_PX)
    probes = fidelity.Probes(pixels, plain(model, "cpu", half=False)(pixels))
    batch = np.resize(pixels, (batch_size, *pixels.shape[1:]))
    rates: list[float] = []

    def report(label: str, encode: Encode, *, lanes: int = 1) -> None:
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        rates.append(tiles_per_s(encode, batch, batches=batches, lanes=lanes))
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if device == "cuda" else ""
        cosine = probes.worst_cosine(lambda tiles: encode(batch)[: len(tiles)])
        print(
            f"  {label:44} {rates[-1]:8.0f} tiles/s {rates[-1] / rates[0]:5.2f}×"
            f"  cosine {cosine:.4f}  {peak}"
        )

    def ours(*, half: bool, compile_after_s: float = math.inf) -> None:
        started = time.perf_counter()
        cfg = model.pretrained_cfg
        network = load("network").TileNetwork(
            copy.deepcopy(model), mean=cfg["mean"], std=cfg["std"], pooling="model"
        )
        load("speedups").skip_unused_tokens(network.backbone, "model")
        runner = load("torch_runner").TorchRunner(
            network,
            device=device,
            input_px=TILE_PX,
            width=probes.reference.shape[1],
            batch_size=batch_size,
            lanes=3,
            faithful=probes.passed_by,
            compile_after_s=compile_after_s,
        )
        if half:
            runner.use_first_faithful(torch.float16, torch.bfloat16)
        runner.encode(batch)
        label = f"{runner.backend}, ready in {time.perf_counter() - started:.0f} s"
        report(label, runner.encode, lanes=runner.lanes)

    print(f"{name}, batches of {batch_size}")
    report("plain fp32", plain(model, device, half=False))
    report("plain autocast", plain(model, device, half=True))
    ours(half=False)
    ours(half=True)
    if compiled:
        torch.compiler.reset()
        ours(half=True, compile_after_s=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="more tiles, ViT-L, and compilation")
    parser.add_argument("--encoder", action="append", help="a timm name; may be repeated")
    parser.add_argument("--batch-size", type=int, default=128, help="at least 8")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU; --device cpu checks that the script runs")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    usual = ["resnet50", "vit_small_patch16_224"] + ["vit_large_patch16_224"] * options.large
    for name in options.encoder or usual:
        compare(
            name,
            device=options.device,
            batch_size=max(options.batch_size, 8),
            batches=150 if options.large else 15,
            compiled=options.large,
        )


if __name__ == "__main__":
    main()
