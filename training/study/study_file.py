"""Reading a study file into the settings of `embed` and `tune`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from eigenslide.pipelines.embed import feature_set_names
from eigenslide.pipelines.settings import EmbedSettings
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.locations import is_remote
from eigenslide.store.settings import (
    WorkspaceSettings,
    fields_of,
    given_once,
    is_location,
    validated,
)
from eigenslide.training.settings import TuneSettings

SECTIONS = {"embed": EmbedSettings, "tune": TuneSettings}
MAX_STUDY_BYTES = 100_000


@dataclass(frozen=True)
class Study:
    embed: EmbedSettings
    tune: TuneSettings


class _TooLargeError(Exception):
    pass


class _TextLoader(yaml.BaseLoader):
    """Keeps `007` and `no` as text, for the settings to convert, and refuses a repeated key."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._size = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Counts an alias as all that it stands for, since aliases of aliases multiply."""
        before = self._size
        node = super().compose_node(parent, index)
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        self._size += self._sizes.get(node, 1 + len(text))
        self._sizes[node] = self._size - before
        if self._size > MAX_STUDY_BYTES:
            raise _TooLargeError
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(
                    f"{key.value!r} is given twice; remove it from line {key.start_mark.line + 1}"
                )
            seen.add(key.value)
        return mapping


def read_study(location: str, where: WorkspaceSettings) -> Study:
    """A study's settings. Its relative paths start from the file's own folder."""
    path = Path(location).expanduser()
    sections = _load(path)
    shared = {"workspace": where.workspace, "store": where.store}
    values: dict[str, dict[str, Any]] = {
        name: _section(sections.get(name), name, declared, path) | shared
        for name, declared in SECTIONS.items()
    }
    if slide_table := values["tune"].get("slide_table"):
        values["embed"].setdefault("slide_table", slide_table)
    section = "embed"
    try:
        # A bare word may name a hub model or a local file, and only the disk can say which.
        embed = validated(EmbedSettings, **values["embed"] | _local_encoders(values["embed"], path))
        values["tune"].setdefault("features", feature_set_names(embed)[0])
        section = "tune"
        return Study(embed, validated(TuneSettings, **values["tune"]))
    except InputError as error:
        raise InputError(f"{path}, under {section}: {error}") from None


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no study file {str(path)!r}; `eigenslide init` writes one")
    too_large = (
        f"{path} is over the limit for a study file ({MAX_STUDY_BYTES // 1000} kB, with its "
        "aliases written out); `eigenslide init` shows what belongs in one"
    )
    if path.stat().st_size > MAX_STUDY_BYTES:
        raise InputError(too_large)
    try:
        sections = yaml.load(path.read_bytes(), _TextLoader)
    except _TooLargeError:
        raise InputError(too_large) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(sections, dict):
        raise InputError(f"{path} needs the sections embed and tune; see `eigenslide init`")
    if unknown := sections.keys() - SECTIONS.keys():
        raise InputError(
            f"{path} has the sections embed and tune, and no {some_of(sorted(unknown))}"
        )
    return sections


def _section(given: object, name: str, declared: Any, path: Path) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{path} needs a section {name} with its settings; see `eigenslide init`")
    try:
        values = given_once(
            (k.replace("-", "_"), v) for k, v in given.items() if v not in ("", "~", "null")
        )
    except InputError as error:
        raise InputError(f"{path}, under {name}: {error}") from None
    if flags := values.keys() & fields_of(WorkspaceSettings).keys():
        raise InputError(f"{path}, under {name}: pass {min(flags)} as the flag --{min(flags)}")
    for key, info in fields_of(declared).items():
        if is_location(info) and isinstance(value := values.get(key), str) and not is_remote(value):
            values[key] = str(path.parent / Path(value).expanduser())
    return values


def _local_encoders(values: dict[str, Any], path: Path) -> dict[str, Any]:
    names = values.get("encoder", [])

    def beside_study(name: object) -> object:
        local = path.parent.absolute() / str(name)
        return str(local) if local.is_file() or (local / "config.json").is_file() else name

    return {"encoder": [beside_study(n) for n in (names if isinstance(names, list) else [names])]}
