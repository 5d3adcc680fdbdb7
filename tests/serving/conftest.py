from functools import cache
from types import SimpleNamespace

import pytest
from tuning_cohorts import tune_here, write_table

import eigenslide
from eigenslide.pipelines.slides import write_synthetic_slide

SMALL = {"hidden": 16, "gate": 8, "epochs": 8, "learning_rate": 0.01}
FAMILIES = {
    "mean": ("vectors", {"C": 10}),
    "anchored": ("vectors", SMALL | {"eigenvectors": 3, "smoothing": 0.01}),
    "abmil": ("vectors", SMALL),
    "mag": ("probabilities", {"bins": 5, "kernel": "rbf", "C": 1, "positive_weight": 0.5}),
    "idh1": ("pixels", {"epochs": 1, "patch_px": 32, "architecture": "A", "pooling": "mean"}),
}


@pytest.fixture(scope="session")
def lab(tmp_path_factory, private_cache, tiny_encoder):
    """Synthetic slides, embedded. `lab.model(family)` gives a champion, trained at first use."""
    root = tmp_path_factory.mktemp("lab")
    (slides := root / "slides").mkdir()
    planted = {
        f"s{n:02}": write_synthetic_slide(slides / f"s{n:02}.svs", seed=n, planted=n % 2 == 1)
        for n in range(16)
    }
    write_table(root / "y.csv", patient_id=list(planted), y=[n % 2 for n in range(16)])
    cohort = {"workspace": root, "labels": root / "y.csv", "target": "y", "folds": 2}
    eigenslide.embed(slides, features="vectors", encoder=tiny_encoder, workspace=root)

    def tune(family, **options):
        features, values = FAMILIES[family]
        if features == "probabilities":
            features = eigenslide.probe(features="vectors", **cohort).features[0]
        elif features == "pixels":
            eigenslide.embed(
                slides, features="pixels", encoder="pixels", tile_px=32, mpp=4, workspace=root
            )
        chosen = {"features": features, "model": family, "aggregator": family, "set": values}
        return tune_here(cohort, bootstraps=50, **chosen | options)

    @cache
    def model(family):
        if tune(family).alias != "champion":
            eigenslide.models_promote(family, force=True, workspace=root)
        return f"models:/{family}@champion"

    return SimpleNamespace(root=root, slides=slides, planted=planted, tune=tune, model=model)
