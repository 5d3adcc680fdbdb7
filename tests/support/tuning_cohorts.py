"""Synthetic cohorts in a workspace, and a search that runs in this process."""

import csv
from pathlib import Path

import numpy as np

from eigenslide import tune
from eigenslide.core.settings import values_of
from eigenslide.store import FeatureStore, Recipe, SlideRecord
from eigenslide.training.data.bags import Summaries
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tuning.spec import build_spec

WIDTH = 8
RECIPE = Recipe(width=WIDTH, imported={"from": "synthetic"})


def shifted_bags(labels, sizes, *, shift, seed=0):
    """Gaussian tiles. In class c > 0, feature c is higher by `shift`."""
    rng = np.random.default_rng(seed)
    sizes = np.broadcast_to(sizes, len(labels))
    return [
        rng.normal(size=(size, WIDTH)) + shift * (label > 0) * np.eye(WIDTH)[label]
        for label, size in zip(labels, sizes, strict=True)
    ]


def write_table(path, **columns):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def write_cohort(root, bags, labels, *, name="a", ids=None, recipe=RECIPE, **columns):
    """Store the bags and write their table. Returns the options that name both."""
    ids = ids or [f"{name}{index:04}" for index in range(len(bags))]
    slides = [
        (
            SlideRecord(slide_id=f"slide-{patient}", patient_id=patient),
            bag,
            np.zeros((len(bag), 2), int),
        )
        for patient, bag in zip(ids, bags, strict=True)
    ]
    FeatureStore(root / "store").create(name, recipe).add(slides)
    write_table(root / f"{name}.csv", patient_id=ids, y=labels, **columns)
    return {"workspace": root, "features": name, "labels": root / f"{name}.csv", "target": "y"}


def settings_for(options, **more):
    return TuneSettings(
        **{"model": "m", "aggregator": "mean", "bootstraps": 100, **options, **more}
    )


def fit_here(problem, folder, *, most=None, pick=0):
    """Run a plan's fits one after another, taking the outstanding one at `pick` each time."""
    ledger, summaries = (
        Ledger(problem.job, folder),
        Summaries(problem.job.features, budget_bytes=1e9),
    )
    while (fits := outstanding(problem.plan, ledger)) and ledger.fitted != most:
        ledger.record(fits[pick], run_fit(problem.job, fits[pick], summaries))
    return ledger


def tune_here(options, **more):
    """`tune` itself, which starts no Ray, because it finds every fit done."""
    settings = settings_for({"report": False, **options, **more})
    fit_here(build_spec(settings), Path(settings.workspace, "search"))
    return tune(**values_of(settings, TuneSettings))


def search_here(options, **more):
    """All of `tune` but Ray and MLflow. Returns the model, the findings and the sheets."""
    settings = settings_for(options, **more)
    problem = build_spec(settings)
    return conclude(problem, fit_here(problem, Path(settings.workspace, "search")), settings)
