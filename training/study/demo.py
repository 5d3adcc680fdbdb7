"""The verb `demo`, which writes a synthetic study and runs it."""

from pathlib import Path

import numpy as np

from eigenslide.core.progress import track
from eigenslide.core.settings import Workspace, verb
from eigenslide.core.tables import write_csv
from eigenslide.pipelines.encoders import write_random_encoder
from eigenslide.pipelines.slides.synthetic import write_synthetic_slide
from eigenslide.training.study.run import StudyReport, run
from eigenslide.training.study.settings import DemoSettings
from eigenslide.training.study.starter import study_text

_PATIENTS = 48
_TEST_PATIENTS = 12
_RIGHT_SIDED_SHARE = {True: 0.85, False: 0.4}


class DemoReport(StudyReport):
    folder: str
    workspace: str


@verb(DemoSettings)
def demo(settings: DemoSettings) -> DemoReport:
    """Run a study on synthetic slides, a third of which hold a planted patch of dense nuclei.

    The encoder is a tiny network with random weights, so nothing is downloaded.
    """
    folder = Workspace.of(settings).folder("demo")
    study = folder / "study.yaml"
    if not study.exists():
        _write_cohort(folder)
        write_random_encoder(folder / "encoder")
        text = study_text(
            embed={"source": "slides", "features": "demo", "encoder": "encoder"},
            tune={
                "labels": "clinical.csv",
                "target": "status",
                "positive": "MSI",
                "side_column": "side",
                "split_column": "split",
                "model": "demo",
                "folds": 3,
                "set": {"hidden": 64, "learning_rate": 0.001},
            },
        )
        study.write_text(text, encoding="utf-8")
    report = run(str(study), workspace=settings.workspace, store=settings.store)
    shown = str(Path(settings.workspace) / "demo")
    return DemoReport(**dict(report), folder=shown, workspace=settings.workspace)


def _write_cohort(folder: Path) -> None:
    random, rows = np.random.default_rng(0), []
    (folder / "slides").mkdir(exist_ok=True)
    with track("Writing synthetic slides", total=_PATIENTS, unit="slides") as meter:
        for number in range(_PATIENTS):
            patient_id, planted = f"synthetic-{number:02}", number % 3 == 0
            write_synthetic_slide(
                folder / "slides" / f"{patient_id}.svs", seed=number, planted=planted
            )
            side = "right" if random.random() < _RIGHT_SIDED_SHARE[planted] else "left"
            split = "test" if number < _TEST_PATIENTS else "train"
            rows.append((patient_id, "MSI" if planted else "MSS", side, split))
            meter.advance()
    write_csv(str(folder / "clinical.csv"), ("patient_id", "status", "side", "split"), rows)
