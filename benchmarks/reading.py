"""Reading alone: eigenslide against OpenSlide with PIL, on the same tiles and one thread.

    python benchmarks/reading.py SLIDE_OR_FOLDER... [--tiles 2000] [--encoder resnet50.tv_in1k]

Each run has a process of its own, so that caches and peak memory are its own too. The baseline
reads from the level that OpenSlide recommends, resizes with PIL's bilinear filter, and is timed
both row by row and in eigenslide's order; the faster counts.
"""

import argparse
import multiprocessing
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openslide
from PIL import Image

from eigenslide.core.errors import SlideError
from eigenslide.pipelines.slides import SLIDE_SUFFIXES, TilePlan, open_slide, plan_tiles, read_tiles
from eigenslide.store.recipe import Tiling

Options = argparse.Namespace


class Run(NamedTuple):
    tiles: int
    seconds: float
    peak_mb: float

    @property
    def rate(self) -> float:
        return self.tiles / self.seconds


def peak_mb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Linux's ru_maxrss includes the peak of the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def read_ours(path: str, plan: TilePlan, options: Options) -> Run:
    tiles = 0
    with open_slide(path, mpp=options.slide_mpp) as slide:
        began = time.perf_counter()
        for start in range(0, len(plan), options.part):
            part = plan.part(start, start + options.part)
            tiles += sum(len(b.index) for b in read_tiles(slide, part, sizes=[options.tile_px]))
        return Run(tiles, time.perf_counter() - began, peak_mb())


def read_baseline(path: str, corners: list[list[int]], side_level0: float, size: int) -> Run:
    with openslide.OpenSlide(path) as slide:
        began = time.perf_counter()
        # The margin lets a level that reports 2.0005 serve a factor of 2.
        level = slide.get_best_level_for_downsample(1.02 * side_level0 / size)
        side = round(side_level0 / slide.level_downsamples[level])
        for x, y in corners:
            tile = slide.read_region((x, y), level, (side, side)).convert("RGB")
            np.asarray(tile.resize((size, size), Image.Resampling.BILINEAR))
        return Run(len(corners), time.perf_counter() - began, peak_mb())


def fastest(repeats: int, read: Callable[..., Run], *arguments: Any) -> Run:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        runs = [pool.submit(read, *arguments).result() for _ in range(repeats)]
    return max(runs, key=lambda run: run.rate)


def worst_cosine(path: str, plan: TilePlan, options: Options) -> float:
    """Between vectors of the same tile from the default reader and from OpenSlide, in fp32."""
    import timm
    import torch

    if options.stage is None:
        model = timm.create_model(options.encoder, pretrained=True, num_classes=0)
    else:
        model = timm.create_model(
            options.encoder, pretrained=True, features_only=True, out_indices=[options.stage]
        )
    config = timm.data.resolve_model_data_config(model.eval())
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    size = config["input_size"][-1]

    def vectors(reader: Any) -> Iterator[torch.Tensor]:
        with open_slide(path, mpp=options.slide_mpp, reader=reader) as slide:
            for batch in read_tiles(slide, plan, sizes=[size]):
                for tiles in torch.from_numpy(batch.pixels[size]).permute(0, 3, 1, 2).split(4):
                    output = model((tiles / 255 - mean) / std)
                    yield output if options.stage is None else output[0].mean(dim=(2, 3))

    with torch.inference_mode():
        ours, theirs = (torch.cat(list(vectors(reader))) for reader in ("auto", "openslide"))
        return float(torch.cosine_similarity(ours, theirs).min())


def compare(path: str, options: Options) -> str:
    tiling = Tiling(tile_px=options.tile_px, mpp=options.mpp, tissue=options.tissue)
    began = time.perf_counter()
    with open_slide(path, mpp=options.slide_mpp) as slide:
        plan = plan_tiles(slide, tiling).part(0, options.tiles)
    planning = f"opened and planned in {time.perf_counter() - began:.2f} s"
    if not len(plan):
        return f"  no tissue, {planning}; --tissue all reads every tile"

    def line(name: str, run: Run) -> str:
        return f"  {name:18}{run.tiles:8,} tiles{run.rate:8,.0f} tiles/s{run.peak_mb:6,.0f} MB peak"

    ours = fastest(options.repeats, read_ours, path, plan, options)
    lines = [f"  {slide.mpp:.4g} µm/px, {planning}", line("eigenslide", ours)]
    if openslide.OpenSlide.detect_format(path) is None:
        return "\n".join([*lines, "  OpenSlide can't open it"])
    orders = plan.coords.tolist(), plan.coords[np.lexsort(plan.coords.T)].tolist()
    baselines = [
        fastest(options.repeats, read_baseline, path, corners, plan.tile_level0, options.tile_px)
        for corners in orders
    ]
    baseline = max(baselines, key=lambda run: run.rate)
    lines += [line("OpenSlide and PIL", baseline), f"  ratio {ours.rate / baseline.rate:.2f}×"]
    if options.encoder:
        lines.append(f"  worst cosine of any tile {worst_cosine(path, plan, options):.4f}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("slides", nargs="+", type=Path, help="slides, or folders of them")
    parser.add_argument("--tiles", type=int, default=2000, help="the most tiles read of a slide")
    parser.add_argument("--part", type=int, default=256, help="tiles in each call to read_tiles")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest of so many runs counts")
    parser.add_argument("--tile-px", type=int, default=224)
    parser.add_argument("--mpp", type=float, default=0.5)
    parser.add_argument("--slide-mpp", type=float, help="overrides every slide's pixel size")
    parser.add_argument("--tissue", choices=["stain-1", "all"], default="stain-1")
    parser.add_argument("--encoder", help="a timm model with which to compare the readers' vectors")
    parser.add_argument("--stage", type=int, help="average this feature map; 3 cuts a ResNet short")
    options = parser.parse_args()
    for given in options.slides:
        found = (path for path in given.rglob("*") if path.suffix.lower() in SLIDE_SUFFIXES)
        for path in sorted(found) if given.is_dir() else [given]:
            print(path.name, flush=True)
            try:
                print(compare(str(path), options))
            except SlideError as error:
                print(f"  refused: {error}")


if __name__ == "__main__":
    main()
