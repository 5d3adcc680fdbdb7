"""The verb `init`, which writes a study file to start from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from eigenslide.core.errors import InputError
from eigenslide.core.settings import Frozen, WorkspaceSettings, fields_of, verb
from eigenslide.pipelines.settings import EmbedSettings
from eigenslide.training.settings import TuneSettings
from eigenslide.training.study.settings import InitSettings

_HEADER = """\
# `eigenslide check FILE` tries this study, and `eigenslide run FILE` runs it.
# Each key is a flag of `embed` or `tune`. Paths start from this file's folder.
"""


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
