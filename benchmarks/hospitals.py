"""The default `tune` at hospitals that it never saw, beside a linear model on the mean vector.

DATA holds `crc`, `glioma` and `kidney`, each as NAME.parquet (a row for each region) and NAME.csv.
Every split holds out a third of the hospitals. The linear model's penalty is chosen by
cross-validation over the training hospitals, and it learns a measurement's ranks.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm, rankdata
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

import eigenslide
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.data.cohort import read_cohort
from eigenslide.training.tasks.linear import fit_linear

TASKS = [
    ("crc", {"target": "msi_status", "positive": "MSI-H"}),
    ("crc", {"target": "tp53"}),
    ("glioma", {"target": "idh"}),
    ("kidney", {"target": "project"}),
    ("crc", {"target": "leukocyte_fraction"}),
    ("crc", {"target": "tmb"}),
    ("glioma", {"target": "fraction_genome_altered"}),
    ("glioma", {"target": "os_days", "event_column": "os_event"}),
    ("kidney", {"target": "os_days", "event_column": "os_event"}),
    ("kidney", {"target": "pfi_days", "event_column": "pfi_event"}),
]
PENALTIES = np.geomspace(1, 1e5, 11)


def hold_out_hospitals(cohort, seed: int) -> np.ndarray:
    """A third of them, with 20 to 45% of the patients and enough of each kind on both sides.

    Every kind is left in two hospitals or more, as `tune` refuses a class from a single one.
    """
    rng, hospitals = np.random.default_rng(seed), np.array(cohort.hospitals)
    while True:
        names = rng.permutation(np.unique(hospitals))
        held_out = np.isin(hospitals, names[: len(names) // 3])
        fewest = min(cohort.strata.counts(rows).min() for rows in (held_out, ~held_out))
        sources = pd.Series(hospitals[~held_out]).groupby(cohort.strata.codes[~held_out]).nunique()
        if 0.2 < held_out.mean() < 0.45 and fewest >= 8 and sources.min() >= 2:
            return held_out


def linear_scores(task, rows, targets, new_rows, penalty: float) -> np.ndarray:
    scaler = StandardScaler().fit(rows)
    rows, new_rows = scaler.transform(rows), scaler.transform(new_rows)
    if task.name == "classification":
        model = LogisticRegression(alpha=penalty, class_weight="balanced", max_iter=1000)
        model.fit(rows, targets)
        probabilities = np.zeros((len(new_rows), task.n_scores))
        probabilities[:, model.classes_] = model.predict_proba(new_rows)
        return probabilities
    if task.name == "regression":
        ranks = norm.ppf((rankdata(targets) - 0.5) / len(targets))
        return Ridge(penalty).fit(rows, ranks).predict(new_rows)[:, None]
    once = np.ones(len(rows))
    fit = fit_linear(lambda outputs: task.loss(outputs, targets, once), rows, 1, penalty=penalty)
    return fit.outputs(new_rows)


def tuned_linear_score(cohort, means: np.ndarray, held_out: np.ndarray) -> float:
    task, train, test = cohort.task, cohort.take(~held_out), cohort.take(held_out).patients()
    rows, folds = means[~held_out], np.empty(len(train), int)
    for fold, (_, own) in enumerate(GroupKFold(5).split(rows, groups=train.hospitals)):
        folds[own] = fold
    patients, scores = train.patients(folds), np.empty((len(train), task.n_scores))

    def cross_validated(penalty: float) -> float:
        for own in folds == np.arange(5)[:, None]:
            scores[own] = linear_scores(task, rows[~own], train.targets[~own], rows[own], penalty)
        return task.main_score(scores[:, None], patients, patients.once())[0]

    best = max(PENALTIES, key=cross_validated)
    tested = linear_scores(task, rows, train.targets, means[held_out], best)
    return task.main_score(tested[:, None], test, test.once())[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--aggregator", action="append", default=[])
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as root:
        for name, options in TASKS:
            vectors, labels = (arguments.data / f"{name}.{end}" for end in ("parquet", "csv"))
            eigenslide.import_features(vectors, features=name, workspace=root)
            cohort = read_cohort(str(labels), LabelSettings(**options))
            bags = pd.read_parquet(vectors).groupby("patient_id")["vector"]
            mean_of = {patient: np.stack(own).mean(axis=0, dtype=float) for patient, own in bags}
            means = np.stack([mean_of[patient] for patient in cohort.patient_ids])
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.splits):
                held_out = hold_out_hospitals(cohort, seed)
                splits = {
                    "patient_id": cohort.patient_ids,
                    "split": np.where(held_out, "test", "train"),
                }
                pd.DataFrame(splits).to_csv(f"{root}/split.csv", index=False)
                found = eigenslide.tune(
                    **options,
                    features=name,
                    labels=(labels, f"{root}/split.csv"),
                    split_column="split",
                    aggregator=arguments.aggregator,
                    model="m",
                    bootstraps=200,
                    report=False,
                    workspace=root,
                )
                rows.append(
                    {
                        "task": f"{name} {options['target']} ({cohort.task.main_title()})",
                        "cv": found.cv.main,
                        "test": found.test.main,
                        "whole bags": (found.test.all_tiles or found.test).main,
                        "linear": tuned_linear_score(cohort, means, held_out),
                    }
                )
                print(
                    *(f"{v:.3f}" if isinstance(v, float) else v for v in rows[-1].values()),
                    found.winner.label,
                    flush=True,
                )
    table = pd.DataFrame(rows).groupby("task", sort=False).mean()
    table.loc["mean"] = table.mean()
    print(table.round(3))


if __name__ == "__main__":
    main()
