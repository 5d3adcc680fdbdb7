"""`import` and `tune` on a synthetic cohort of real size, and on one with a tenth of the patients.

Every tile is drawn from one pool and shifted by its patient's offset. In half of the patients, one
tile in 200 is of a kind that the pool lacks. Memory is that of all the command's processes,
and the bytes read count the page cache's too.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from processes import eigenslide

from eigenslide.core.tables import write_csv

POOL_TILES, TISSUE_KINDS = 100_000, 16


def write_files(folder: Path, *, patients: int, tiles: int, width: int) -> None:
    torch.manual_seed(0)
    kinds = torch.randn(TISSUE_KINDS + 1, width)
    pool = torch.randn(POOL_TILES, width) + kinds[torch.arange(POOL_TILES) % TISSUE_KINDS]
    folder.mkdir()
    for number in range(patients):
        bag = pool[torch.randint(POOL_TILES, (tiles,))]
        lesion = torch.randperm(tiles)[: number % 2 * tiles // 200]
        bag[lesion] = kinds[-1] + torch.randn(len(lesion), width)
        with h5py.File(folder / f"p{number:05}.h5", "w") as file:
            file["features"] = bag.add_(0.3 * torch.randn(width)).half().numpy()
            file["coords"] = np.column_stack(np.divmod(np.arange(tiles), 100)) * 256
    rows = [(f"p{number:05}", number % 2) for number in range(patients)]
    write_csv(f"{folder}.csv", ["patient_id", "y"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"patients": 1000, "tiles": 10_000, "width": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    for patients in (arguments.patients // 10, arguments.patients):
        with tempfile.TemporaryDirectory() as scratch:
            files = Path(scratch, "files")
            write_files(files, patients=patients, tiles=arguments.tiles, width=arguments.width)
            shared = ["--features", "set", "--workspace", Path(scratch, "workspace")]
            tune = ["tune", *shared, "--labels", f"{files}.csv", "--target", "y", "--model", "m"]
            commands = {
                "import": ["import", files, *shared],
                "tune": tune,
                "tune abmil": [*tune, "--aggregator", "abmil"],
            }
            for title, command in commands.items():
                run = eigenslide(*command)
                score = f"  cv {run.result['cv']['auroc']:.2f}" if "cv" in run.result else ""
                print(
                    f"{patients:>6,} patients  {title:<11}{run.seconds:6.0f} s"
                    f"{run.tree_mb:8,.0f} MB{run.read_mb / 1e3:7.1f} GB read{score}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
