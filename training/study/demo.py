"""The verbs `demo` and `init`, which write a study to start from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from eigenslide.core.errors import InputError
from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen, Workspace, WorkspaceSettings, fields_of, verb
from eigenslide.core.tables import write_csv
from eigenslide.pipelines.encoders import write_random_encoder
from eigenslide.pipelines.settings import EmbedSettings
from eigenslide.pipelines.slides.synthetic import write_synthetic_slide
from eigenslide.training.settings import TuneSettings
from eigenslide.training.study.run import StudyReport, run
from eigenslide.training.study.settings import DemoSettings, InitSettings

_HEADER = """\
# `eigenslide check FILE` tries this study, and `eigenslide run FILE` runs it.
# Each key is a flag of `embed` or `tune`. Paths start from this file's folder.
"""

PATIENTS = 48
TEST_PATIENTS = 12
RIGHT_SIDED_SHARE = {True: 0.85, False: 0.4}


class Starter(Frozen):
    study: str


@verb(InitSettings)
def init(settings: InitSettings) -> Starter:
    """Write a study file that lists every setting with its help and its default."""
    path = Path(settings.study).expanduser()
    if path.exists():
        raise InputError(f"{path} exists already; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    text = study_text(
        embed={"source": "slides", "features": "resnet50", "encoder": "resnet50-trunc"},
        tune={"labels": "clinical.csv", "target": "label", "model": "my-model"},
    )
    path.write_text(text, encoding="utf-8")
    return Starter(study=str(path))


def study_text(*, embed: dict[str, Any], tune: dict[str, Any]) -> str:
    """A study with these values, and all other settings as comments."""
    sections = (("embed", EmbedSettings, embed), ("tune", TuneSettings, tune))
    return "\n".join([_HEADER, *(line for section in sections for line in _lines(*section))])


def _lines(name: str, declared: Any, chosen: dict[str, Any]) -> Iterator[str]:
    yield f"{name}:"
    fields = fields_of(declared)
    for key in chosen | fields:
        if key in fields_of(WorkspaceSettings):
            continue
        info = fields[key]
        default = None if info.is_required() else info.get_default(call_default_factory=True)
        value = chosen.get(key, default)
        shown = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True).strip()[1:-1]
        yield f"  # {' '.join((info.description or '').split())}"
        yield f"  {'' if key in chosen else '# '}{key}: {'' if value is None else shown}".rstrip()
        yield ""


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
    with track("Writing synthetic slides", total=PATIENTS, unit="slides") as meter:
        for number in range(PATIENTS):
            patient_id, planted = f"synthetic-{number:02}", number % 3 == 0
            write_synthetic_slide(
                folder / "slides" / f"{patient_id}.svs", seed=number, planted=planted
            )
            side = "right" if random.random() < RIGHT_SIDED_SHARE[planted] else "left"
            split = "test" if number < TEST_PATIENTS else "train"
            rows.append((patient_id, "MSI" if planted else "MSS", side, split))
            meter.advance()
    write_csv(str(folder / "clinical.csv"), ("patient_id", "status", "side", "split"), rows)
