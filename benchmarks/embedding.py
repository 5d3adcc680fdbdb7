"""Slides to stored vectors: eigenslide beside a plain loop and the peers, each at its best.

    python benchmarks/embedding.py SLIDES --tuning-slides FEW_SLIDES --encoder resnet50-trunc \\
        --peer lazyslide=ENV/bin/python --peer slide2vec=ENV/bin/python

Every rival's batch size, and then its other options, are chosen on the tuning slides. Each tool
finds tissue in its own way, so rates are compared, not times.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from processes import eigenslide, measure

from eigenslide.pipelines.embedding.estimate import encoding_rate
from eigenslide.pipelines.encoders import load_encoder, resolve_encoder

BATCH_SIZES = (2, 4, 8, 32)
OTHER_OPTIONS = {
    "plain": [["--workers", "1"]],
    "lazyslide": [["--workers", "1"], ["--reader", "fastslide"]],
    "slide2vec": [["--workers", "1"]],
}


class Row(NamedTuple):
    name: str
    tiles: int
    work_s: float
    startup_s: float
    peak_mb: float

    @property
    def rate(self) -> float:
        return self.tiles / self.work_s


def rival(name: str, python: str, slides: Path, encoder: str, options: Sequence[str]) -> Row:
    script = Path(__file__).parent / "peers" / f"{name}_run.py"
    with tempfile.TemporaryDirectory() as out:
        run = measure(python, script, slides, "--encoder", encoder, "--out", out, *options)
    tiles, work_s, startup_s = (run.result[key] for key in ("tiles", "work_s", "startup_s"))
    row = Row(" ".join([name, *options]), tiles, work_s, startup_s, run.tree_mb)
    print(f"  {row.name}: {row.rate:.1f} tiles/s on {tiles} tiles", file=sys.stderr)
    return row


def best_options(name: str, python: str, arguments: argparse.Namespace) -> list[str]:
    def rate(options: list[str]) -> tuple[float, list[str]]:
        return rival(
            name, python, arguments.tuning_slides, arguments.encoder, options
        ).rate, options

    best = max(rate(["--batch-size", str(size)]) for size in arguments.batch_sizes)
    for option in OTHER_OPTIONS[name]:
        best = max(best, rate([*best[1], *option]))
    return best[1]


def ours(slides: Path, encoder: str, precision: str) -> Row:
    with tempfile.TemporaryDirectory() as workspace:
        flags = ["--encoder", encoder, "--precision", precision, "--workspace", workspace]
        run = eigenslide("embed", slides, "--features", "benchmark", *flags)
    timing = run.result["timing"]
    # Python's own start and its exit are both charged to start-up.
    startup_s = timing["startup_s"] + run.seconds - timing["total_s"]
    name = f"eigenslide, {run.result['backends'][0]}"
    return Row(name, run.result["tiles"], timing["work_s"], startup_s, run.tree_mb)


def bare_rate(encoder: str, precision: str) -> float:
    """This also leaves the converted model in the cache."""
    spec = resolve_encoder(encoder)
    loaded = load_encoder(spec, device="cpu", precision=precision, threads=os.cpu_count())
    return encoding_rate(loaded, spec.encoding.input_px, seconds=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path, help="folder of .svs files")
    parser.add_argument("--tuning-slides", type=Path, required=True)
    parser.add_argument("--encoder", default="resnet50-trunc")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=BATCH_SIZES)
    arguments = parser.parse_args()

    rivals = []
    for name, python in [("plain", sys.executable), *(p.split("=") for p in arguments.peer)]:
        options = best_options(name, python, arguments)
        rivals.append(rival(name, python, arguments.slides, arguments.encoder, options))
    rows = []
    for precision in ("auto", "fp32"):
        bare = bare_rate(arguments.encoder, precision)
        rows.append(row := ours(arguments.slides, arguments.encoder, precision))
        print(f"{row.name} keeps {row.rate / bare:.0%} of the bare encoder's {bare:.1f} tiles/s")
        if row.name.endswith("fp32"):
            break

    print(f"\n| {arguments.encoder} | Tiles | Tiles/s | Ours over it | Start-up, s | Peak MB |")
    print("|---|---|---|---|---|---|")
    for row in [*rows, *rivals]:
        ratios = ", ".join(f"{each.rate / row.rate:.2f}×" for each in rows)
        print(
            f"| {row.name} | {row.tiles:,} | {row.rate:.1f} | {ratios} | {row.startup_s:.1f} "
            f"| {row.peak_mb:,.0f} |"
        )


if __name__ == "__main__":
    main()
