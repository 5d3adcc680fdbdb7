"""The time and memory of `tune` on a synthetic cohort, and on one with ten times the patients.

Both cohorts exceed the memory budget, so both stream. Ray and MLflow are warmed up first, so that
start-up doesn't flatter the ratio. Memory is read from /proc, on Linux.
"""

import argparse
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from synthetic_cohort import write_cohort

import eigenslide
from eigenslide.pipelines.runtime.cluster import connected

SIZES = {"small": (40, 100, 64), "large": (200, 1000, 512)}
GROWTH = 10


def largest_fitter_mb() -> float:
    """The private memory of the largest process that is running fits."""
    sizes = [0.0]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if (process / "cmdline").read_bytes().startswith(b"ray::Fitter"):
                sizes.append(
                    int((process / "status").read_text().split("RssAnon:")[1].split()[0]) / 1e3
                )
    return max(sizes)


def measure(cohort: dict[str, object], *, epochs: int, memory_gb: float) -> tuple[float, float]:
    """Seconds, and a fitting process's peak memory."""
    done, sizes_mb = threading.Event(), [0.0]

    def watch() -> None:
        while not done.wait(0.5):
            sizes_mb.append(largest_fitter_mb())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    eigenslide.tune(
        **cohort,
        aggregator=("mean", "anchored", "abmil"),
        set={"epochs": epochs, "eigenvectors": 8, "smoothing": 0, "learning_rate": 5e-4},
        memory_gb=memory_gb,
    )
    done.set()
    return time.perf_counter() - start, max(sizes_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--patients", type=int, help="of the smaller cohort")
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()
    patients, tiles, width = SIZES[arguments.size]
    patients = arguments.patients or patients
    patient_gb = tiles * width * 2 / 1e9
    options = {"epochs": arguments.epochs, "memory_gb": patients * patient_gb / 2}
    print(f"synthetic bags of {tiles:,} × {width:,}; budget {options['memory_gb']:.3g} GB")

    seconds = []
    with tempfile.TemporaryDirectory() as scratch, connected():
        measure(write_cohort(Path(scratch), patients=20, tiles=10, width=width), **options)
        for count in (patients, GROWTH * patients):
            cohort = write_cohort(
                Path(scratch, str(count)), patients=count, tiles=tiles, width=width
            )
            elapsed, peak_mb = measure(cohort, **options)
            seconds.append(elapsed)
            print(
                f"{count:,} patients, {count * patient_gb:.3g} GB: {elapsed:,.1f} s, "
                f"largest fitting process {peak_mb:,.0f} MB"
            )
    print(f"{GROWTH}× the patients took {seconds[1] / seconds[0]:.1f}× the time")


if __name__ == "__main__":
    main()
