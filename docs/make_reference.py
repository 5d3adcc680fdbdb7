"""Print reference.md, from the settings that the commands are made of."""

from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from eigenslide.cli.commands import COMMANDS
from eigenslide.cli.main import default_of, flag_of, metavar_of
from eigenslide.core.settings import WorkspaceSettings, fields_of
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.training.cohorts.settings import LabelSettings

SHARED = {"workspace": WorkspaceSettings, "slide": SlideSettings, "label": LabelSettings}

HEADER = """\
# Reference

Every flag of every command. In Python a flag is a keyword argument, and in a
[study file](studies.md) a key: `--tile-px` is `tile_px`.
`make docs` writes this page from the code.
"""


def table(declared: Any, *, without: list[Any]) -> Iterator[str]:
    def row(name: str, info: FieldInfo) -> str:
        typed = f"{flag_of(name)} {metavar_of(info)}".strip() if info.kw_only else name.upper()
        default = "required" if info.is_required() else default_of(info)
        cells = f"`{typed}`", default, " ".join(str(info.description).split())
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    elsewhere = {row(*field) for other in without for field in fields_of(other).items()}
    rows = [row(*field) for field in fields_of(declared).items() if row(*field) not in elsewhere]
    if rows:
        yield "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows, ""])


def sections() -> Iterator[str]:
    yield HEADER
    for command in COMMANDS:
        shared = {name: cls for name, cls in SHARED.items() if issubclass(command.settings, cls)}
        links = ", ".join(f"[{name}](#{name}-settings)" for name in shared)
        yield f"## {command.name}\n"
        yield str(command.settings.__doc__)
        yield f"In Python, `{command.function}`. It takes the {links} settings.\n"
        yield from table(command.settings, without=list(shared.values()))
    for name, declared in SHARED.items():
        yield f"## {name.capitalize()} settings\n"
        yield from table(declared, without=[WorkspaceSettings] * (name != "workspace"))


if __name__ == "__main__":
    print("\n".join(sections()), end="")
