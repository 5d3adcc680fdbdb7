"""`tune` from the shell to a registered model, beside another installed release of eigenslide.

`cohorts` takes Parquet files of `hospitals.py`, and holds out a third of each one's hospitals.
`bags` takes folders of CLAM's files, each with a labels.csv of patient_id, status and split.
Each release imports the vectors into a workspace of its own, and that isn't timed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from hospitals import hold_out_hospitals
from processes import measure

from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.data.cohort import read_cohort

TARGETS = {"crc": "tp53", "glioma": "idh", "kidney": "project"}

Job = tuple[str, Path, Path, str]
"""A name, the vectors, the table and its target."""


def cohort_job(vectors: Path, scratch: Path, seed: int) -> Job:
    labels, target = vectors.with_suffix(".csv"), TARGETS[vectors.stem]
    cohort = read_cohort(str(labels), LabelSettings(target=target))
    table = pd.read_csv(labels, dtype=str).set_index("patient_id")
    table = table.loc[list(cohort.patient_ids), [target]]
    table["split"] = np.where(hold_out_hospitals(cohort, seed), "test", "train")
    table.to_csv(scratch / labels.name)
    return f"{vectors.stem} {target}", vectors, scratch / labels.name, target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["cohorts", "bags"])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--other", help="the Python of the other release; without it, ours alone")
    parser.add_argument("--aggregator", action="append", default=[])
    parser.add_argument("--whole", action="store_true", help="train on the test patients too")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    pythons = {"ours": sys.executable} | ({"other": arguments.other} if arguments.other else {})
    with tempfile.TemporaryDirectory() as scratch:
        jobs: list[Job] = [(d.name, d, d / "labels.csv", "status") for d in arguments.data]
        if arguments.kind == "cohorts":
            jobs = [cohort_job(each, Path(scratch), arguments.seed) for each in arguments.data]
        for name, vectors, table, target in jobs:
            seconds = []
            for release, python in pythons.items():
                with tempfile.TemporaryDirectory() as workspace:
                    shared = ["--features", "set", "--workspace", workspace, "--json"]
                    measure(python, "-m", "eigenslide", "import", vectors, *shared)
                    flags = ["--labels", table, "--target", target]
                    flags += [] if arguments.whole else ["--split-column", "split"]
                    flags += [f"--aggregator={each}" for each in arguments.aggregator]
                    tuned = measure(
                        python, "-m", "eigenslide", "tune", *flags, "--model=m", *shared
                    )
                seconds.append(tuned.seconds)
                parts = ["cv"] if arguments.whole else ["cv", "test"]
                scores = "".join(f"  {part} {tuned.result[part]['auroc']:.3f}" for part in parts)
                print(
                    f"{name:<16}{release:<6}{tuned.seconds:6.0f} s{seconds[-1] / seconds[0]:6.1f}×"
                    f"{scores}  {tuned.result['winner']['aggregator']}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
