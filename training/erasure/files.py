"""Finding the heatmaps, server jobs and other files of a workspace that concern erased patients."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Set
from pathlib import Path

from eigenslide.store.masks import file_name_of
from eigenslide.store.workspace import Workspace
from eigenslide.training.erasure.mentions import Mentions

MAX_TEXT_BYTES = 2**28

_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".md", ".json", ".yaml", ".yml", ".html"}
_NAMING_KEY = re.compile("slide|patient|heatmaps|regions|error")
_SEPARATOR = re.compile(r"""[,;\t"<>\r\n]""")


def heatmaps_of(workspace: Workspace, slides: Set[str]) -> list[Path]:
    names = set(map(file_name_of, slides))
    return [file for file in files_under(workspace.root / "heatmaps") if file.stem in names]


def jobs_of(workspace: Workspace, mentions: Mentions) -> list[Path]:
    """All parts of the jobs that name them. A server keeps each part as KIND/ID or KIND/ID.json."""
    jobs = defaultdict(list)
    for part in sorted((workspace.root / "jobs").glob("*/*")):
        jobs[part.stem].append(part)
    return [
        part
        for parts in jobs.values()
        if any(_names_them(text, mentions) for each in parts for text in _texts_of_job(each))
        for part in parts
    ]


def unpacked_images_of(workspace: Workspace, mentions: Mentions) -> list[Path]:
    """`reproduce idh1` unpacks its table there, and does so again if the folder is gone."""
    labels = sorted((workspace.root / "images").glob("*/labels.csv"))
    return [file.parent for file in labels if _holds_them(file, mentions)]


def others_that_name(workspace: Workspace, mentions: Mentions, *, spared: Set[Path]) -> list[Path]:
    """The user's own files in the workspace, by their names or, if they are text, their content."""
    return [
        file
        for file in files_under(workspace.root, spared=spared)
        if _names_them(str(file.relative_to(workspace.root)), mentions)
        or _holds_them(file, mentions)
    ]


def files_under(root: Path, *, spared: Set[Path] = frozenset()) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if Path(folder, name) not in spared)
        yield from (Path(folder, name) for name in sorted(names))


def _texts_of_job(part: Path) -> Iterator[str]:
    if part.is_dir() and part.parent.name == "uploads":
        yield from (file.name for file in files_under(part))
    elif part.suffix == ".json":
        try:
            yield from _naming_texts(json.loads(part.read_bytes()))
        except ValueError:
            yield part.read_text(errors="replace")


def _naming_texts(value: object, key: str = "") -> Iterator[str]:
    """Other fields hold states and classes, which an id such as `1` would match."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _naming_texts(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _naming_texts(each, key)
    elif isinstance(value, str) and _NAMING_KEY.search(key):
        yield value


def _names_them(text: str, mentions: Mentions) -> bool:
    return any(map(mentions.is_erased, text.split("/"))) or mentions.are_in(text)


def _holds_them(file: Path, mentions: Mentions) -> bool:
    try:
        if file.suffix.lower() not in _TEXT_SUFFIXES or file.stat().st_size > MAX_TEXT_BYTES:
            return False
        with file.open(errors="replace") as lines:
            cells = (
                c for line in lines if mentions.may_be_in(line) for c in _SEPARATOR.split(line)
            )
            return any(map(mentions.are_in, cells))
    except OSError:
        return False
