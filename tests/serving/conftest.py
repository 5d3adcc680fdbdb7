from types import SimpleNamespace

import pytest
from tuning_cohorts import tune_here, write_table

import eigenslide
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.pipelines.slides import write_synthetic_slide

SMALL = {"hidden": 16, "gate": 8, "epochs": 8, "learning_rate": 0.01}
FAMILIES = {
    "mean": ("vectors", {"C": 10}),
    "anchored": ("vectors", SMALL | {"eigenvectors": 3, "smoothing": 0.01}),
    "abmil": ("vectors", SMALL),
    "mag": ("probabilities", {"bins": 5, "kernel": "rbf", "C": 1, "positive_weight": 0.5}),
    "idh1": ("pixels", {"epochs": 1, "patch_px": 32, "architecture": "A", "pooling": "mean"}),
}


@pytest.fixture(scope="package")
def lab(tmp_path_factory, private_cache, tiny_encoder):
    """Synthetic slides, embedded, with a model of each family named after its aggregator."""
    root = tmp_path_factory.mktemp("lab")
    (slides := root / "slides").mkdir()
    planted = {
        f"s{n:02}": write_synthetic_slide(slides / f"s{n:02}.svs", seed=n, planted=n % 2 == 1)
        for n in range(16)
    }
    write_table(root / "y.csv", patient_id=list(planted), y=[n % 2 for n in range(16)])
    cohort = {"workspace": root, "labels": root / "y.csv", "target": "y", "folds": 2}
    with connected():
        eigenslide.embed(slides, features="vectors", encoder=tiny_encoder, workspace=root)
        eigenslide.embed(
            slides, features="pixels", encoder="pixels", tile_px=32, mpp=4, workspace=root
        )
        probed = eigenslide.probe(features="vectors", **cohort).features[0]
        reports = {
            name: tune_here(
                cohort,
                features=probed if features == "probabilities" else features,
                model=name,
                aggregator=name,
                set=settings,
                bootstraps=50,
                report=name == "mean",
            )
            for name, (features, settings) in FAMILIES.items()
        }
        for name in (name for name, report in reports.items() if report.alias != "champion"):
            eigenslide.models_promote(name, force=True, workspace=root)
        yield SimpleNamespace(root=root, slides=slides, planted=planted, reports=reports)
