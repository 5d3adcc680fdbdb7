"""From a verb's settings to command-line parameters, and back.

Flags arrive as text and the settings validate them, so every interface gives the same messages.
Each flag arrives as a list, because the parser would keep only the last value of a repeated one.
"""

from collections.abc import Iterator
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from eigenslide.store.errors import InputError
from eigenslide.store.settings import fields_of, given_once, is_location


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_of(info: FieldInfo) -> str:
    """The default as a user would type it, or nothing when there is none."""
    default = None if info.is_required() else info.get_default(call_default_factory=True)
    if isinstance(default, tuple | dict):
        return ", ".join(map(str, default))
    return (
        ""
        if default is None
        else str(default).lower()
        if isinstance(default, bool)
        else str(default)
    )


def metavar_of(info: FieldInfo) -> str:
    kind = _bare(info.annotation)
    if get_origin(kind) is Literal:
        return "|".join(map(str, get_args(kind)))
    if get_origin(kind) is dict:
        return "KEY=VALUE"
    return "PATH" if is_location(info) else {int: "N", float: "X", bool: ""}.get(kind, "TEXT")


def parameters_of(declared: Any) -> Iterator[Parameter]:
    for name, info in fields_of(declared).items():
        kind, flag = _bare(info.annotation), flag_of(name)
        summary = " ".join((info.description or "").split())
        if not info.kw_only:
            text: Any = list[str] | None if get_origin(kind) in (tuple, dict) else str | None
            annotation: Any = Annotated[text, typer.Argument(help=summary, metavar=name.upper())]
        elif kind is bool:
            switch = f"{flag}/--no-{flag[2:]}" if info.default is not False else flag
            annotation = Annotated[list[bool] | None, typer.Option(switch, help=summary)]
        else:
            summary += f"  [default: {default}]" if (default := default_of(info)) else ""
            option = typer.Option(flag, help=summary, metavar=metavar_of(info))
            annotation = Annotated[list[str] | None, option]
        default_value = Parameter.empty if info.is_required() else None
        yield Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default_value)


def values_from(flags: dict[str, Any], declared: Any) -> dict[str, Any]:
    """The flags that were given, with `key=value` pairs gathered."""
    values = {name: value for name, value in flags.items() if value not in (None, [])}
    for name, info in fields_of(declared).items():
        if name not in values:
            continue
        flag, shape = flag_of(name), get_origin(_bare(info.annotation))
        if shape is dict:
            values[name] = _pairs(flag, values[name])
        elif shape is not tuple and info.kw_only:
            values[name] = given_once((flag, value) for value in values[name])[flag]
    return values


def _pairs(flag: str, given: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in given if "=" not in pair]:
        raise InputError(f"{flag} takes KEY=VALUE, not {wrong[0]!r}")
    try:
        return given_once(pair.partition("=")[::2] for pair in given)
    except InputError as error:
        several = ", with commas between the values to search" if flag == "--set" else ""
        raise InputError(f"{flag} {error}{several}") from None


def _bare(annotation: Any) -> Any:
    """A type without its constraints and without `| None`."""
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return _bare(next(each for each in get_args(annotation) if each is not NoneType))
    return annotation
