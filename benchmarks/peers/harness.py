"""The arguments and the report that every peer's script shares. It imports nothing heavy."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TILE_PX = 224
MPP = 0.5

# For each encoder: its timm name, and the arguments that build it.
TIMM: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet50-trunc": ("resnet50.tv_in1k", {"features_only": True, "out_indices": (3,)}),
    "vit_small_patch16_224.dino": ("vit_small_patch16_224.dino", {"num_classes": 0}),
}

Embed = Callable[[list[Path]], int]


def pooled(output: Any) -> Any:
    """Vectors from a timm model's output. A network that is cut short gives a list of maps."""
    return output[0].mean((2, 3)) if isinstance(output, list) else output


def run(parser: argparse.ArgumentParser, start: Callable[[argparse.Namespace], Embed]) -> None:
    """Time `start`, which imports and loads, apart from the function that it returns.

    That function stores the slides' vectors and returns how many there are.
    """
    parser.add_argument("slides", type=Path, help="folder of .svs files")
    parser.add_argument("--encoder", choices=TIMM, required=True)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=0, help="processes that read tiles")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    slides = sorted(options.slides.resolve().glob("*.svs"))
    if not slides:
        parser.error(f"there is no .svs file in {options.slides}")
    options.out.mkdir(parents=True, exist_ok=True)

    began = time.perf_counter()
    embed = start(options)
    ready = time.perf_counter()
    tiles = embed(slides)
    work_s = time.perf_counter() - ready
    print(json.dumps({"tiles": tiles, "startup_s": ready - began, "work_s": work_s}))
