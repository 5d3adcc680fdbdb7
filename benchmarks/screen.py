"""`screen` against one `tune --aggregator mean` for each target, on a synthetic cohort.

The targets are classes, measurements and survival times in turn, and one in ten depends on the
tissue. Both commands start from the shell. `screen` goes first and so reads the bags; `tune` finds
their mean vectors stored, and its total is extrapolated from a sample of the targets.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from processes import eigenslide
from synthetic_cohort import write_cohort

HOSPITALS = 20


def write_targets(root: Path, count: int) -> list[list[str]]:
    """Gives each target's flags for `tune`."""
    table, rng = pd.read_csv(root / "patients.csv"), np.random.default_rng(0)
    patients, flags = len(table), []
    columns = {
        "patient_id": table["patient_id"],
        "hospital": rng.integers(HOSPITALS, size=patients),
    }
    for n in range(count):
        values = rng.normal(size=patients) + 2 * table["y"] * (n % 10 == 0)
        if n % 3 == 2:
            columns[f"t{n}_days"] = np.ceil(1000 * np.exp(-values))
            columns[f"t{n}_event"] = (rng.random(patients) < 0.4).astype(int)
            flags.append(["--target", f"t{n}_days", "--event-column", f"t{n}_event"])
        else:
            columns[f"t{n}"] = values.round(3) if n % 3 else (values > 1).astype(int)
            flags.append(["--target", f"t{n}"])
    pd.DataFrame(columns).to_csv(root / "targets.csv", index=False)
    return flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"patients": 1000, "tiles": 500, "width": 1024, "targets": 500, "sample": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_cohort(
            root, patients=arguments.patients, tiles=arguments.tiles, width=arguments.width
        )
        flags = write_targets(root, arguments.targets)
        shared = ["--workspace", root, "--features", "bags", "--labels", root / "targets.csv"]
        screen = eigenslide("screen", *shared)
        tune_s = [
            eigenslide("tune", *shared, *own, "--aggregator", "mean", "--model", "m").seconds
            for own in flags[: arguments.sample]
        ]
    found = [row["target"] for row in screen.result["targets"] if row["q"] <= 0.05]
    true = [name for name in found if name.removesuffix("_days").endswith("0")]
    print(f"screen: {len(screen.result['targets'])} targets in {screen.seconds:.1f} s")
    print(f"  {len(true)} true and {len(found) - len(true)} false discoveries")
    print(f"tune: {', '.join(f'{s:.1f}' for s in tune_s)} s a target")
    print(f"ratio: {np.mean(tune_s) * arguments.targets / screen.seconds:.0f}×")


if __name__ == "__main__":
    main()
