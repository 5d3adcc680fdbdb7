"""Synthetic cohorts in a workspace, and a search that runs in this process."""

import csv
from pathlib import Path

import numpy as np

from eigenslide import tune
from eigenslide.core.settings import Workspace, values_of
from eigenslide.store import FeatureStore, Recipe, SlideRecord
from eigenslide.training.data.dataset import Notes
from eigenslide.training.model.predictor import Predictor, loose_bag
from eigenslide.training.model.trained import Query
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tune import search
from eigenslide.training.tuning.executors import LocalExecutor, run_search
from eigenslide.training.tuning.fits import FitCache
from eigenslide.training.tuning.fitter import Fitter
from eigenslide.training.tuning.space import default_aggregators, search_space
from eigenslide.training.tuning.spec import build_spec
from eigenslide.training.tuning.strategies import TrialQueue, strategy_of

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


def spec_for(options, **more):
    return build_spec(settings_for(options, **more), Notes())[0]


def fit_here(spec, root, *, most=None, pick=0):
    """Run up to `most` trials in the workspace `root`, each time the pending one at `pick`."""
    cache = FitCache(spec, Workspace(Path(root), ""))
    queue, fitter = TrialQueue(strategy_of(spec), cache), Fitter(spec, budget_bytes=1e9)
    while (trials := queue.pending()) and cache.fitted != most:
        *_, last = fitter.run([trials[pick]])
        cache.record(trials[pick], last.results[trials[pick]])
    return cache


def tune_here(options, **more):
    """`tune` itself, which starts no Ray, because it finds every fit done."""
    settings = settings_for({"report": False, **options, **more})
    spec, _ = build_spec(settings, Notes(quiet=True))
    run_search(spec, FitCache(spec, Workspace.of(settings)), LocalExecutor())
    return tune(**values_of(settings, TuneSettings))


def search_here(options, **more):
    """All of `tune` but Ray and MLflow. Returns the model, the summary and the whole result."""
    settings, notes = settings_for(options, **more), Notes()
    spec, test = build_spec(settings, notes)
    run_search(spec, cache := FitCache(spec, Workspace.of(settings)), LocalExecutor())
    result = search(spec, test, cache, notes)
    return result.model, result.summary, result


def answer(model, tiles, clinical_value=None):
    return Predictor(model, least_tiles=1).answer(loose_bag(tiles), Query(clinical_value))


def configurations(names, chosen, recipes, task):
    searched = {k: names or default_aggregators(r, typical_tiles=1) for k, r in recipes.items()}
    return search_space(searched, chosen, recipes, task).configurations
