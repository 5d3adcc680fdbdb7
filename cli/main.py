"""The `eigenslide` command. Its flags are derived from each verb's settings.

Flags arrive as text and the settings validate them, so every interface gives the same messages.
Each flag arrives as a list, because the parser would keep only the last value of a repeated one.
"""

import gc
import inspect
import json
import logging
import pkgutil
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from eigenslide.cli.commands import COMMANDS, GROUPS, Command
from eigenslide.core.errors import EigenslideError, InputError, JobError
from eigenslide.core.settings import fields_of, given_once, is_location

SOME_SLIDES_FAILED, BAD_INPUT, JOB_STOPPED, INTERRUPTED = 1, 2, 3, 130

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_JSON_FLAG = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")],
)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Importing makes millions of objects that never die, and each collection would walk them all.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        build_app()(prog_name="eigenslide")
    finally:
        # This skips a last, slow collection. Triton, which timm loads, would report it as a leak.
        if "triton" not in sys.modules:
            gc.freeze()


def build_app() -> typer.Typer:
    apps = {
        group: typer.Typer(
            help=summary,
            no_args_is_help=True,
            add_completion=False,
            rich_markup_mode=None,
            pretty_exceptions_enable=False,
        )
        for group, summary in GROUPS.items()
    }
    for command in COMMANDS:
        group, _, name = command.name.rpartition(" ")
        apps[group].command(name, help=command.settings.__doc__)(_callback(command))
    for group in filter(None, GROUPS):
        apps[""].add_typer(apps[group], name=group)
    return apps[""]


def _callback(command: Command) -> Any:
    def callback(*, as_json: bool, **flags: Any) -> None:
        _run(command, flags, as_json=as_json)

    signature = inspect.Signature([*_parameters_of(command.settings), _JSON_FLAG])
    callback.__signature__ = signature  # type: ignore[attr-defined]
    callback.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    return callback


def _run(command: Command, flags: dict[str, Any], *, as_json: bool) -> None:
    _show_only_our_notes(once=not command.keeps_log)
    try:
        with redirect_stdout(sys.stderr):
            result = pkgutil.resolve_name(command.verb)(**_values_from(flags, command.settings))
    except KeyboardInterrupt:
        _stop("interrupted; run the same command again to resume", INTERRUPTED, as_json)
    except JobError as error:
        _stop(str(error), JOB_STOPPED, as_json)
    except (
        EigenslideError,
        FileNotFoundError,
        FileExistsError,
        NotADirectoryError,
        IsADirectoryError,
        PermissionError,
    ) as error:
        _stop(str(error), BAD_INPUT, as_json)
    except OSError as error:
        _stop(
            f"the storage failed: {error}. Finished work is kept; run this again",
            JOB_STOPPED,
            as_json,
        )
    if as_json:
        print(result.model_dump_json())
    else:
        from rich.console import Console

        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        pkgutil.resolve_name(command.show)(result, console)
    if getattr(result, "failures", None):
        raise typer.Exit(SOME_SLIDES_FAILED)


def _stop(message: str, status: int, as_json: bool) -> NoReturn:
    print(f"eigenslide: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    raise typer.Exit(status)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_of(info: FieldInfo) -> str:
    """The default as a user would type it, or nothing when there is none."""
    default = None if info.is_required() else info.get_default(call_default_factory=True)
    if isinstance(default, tuple | dict):
        return ", ".join(map(str, default))
    if isinstance(default, bool):
        return str(default).lower()
    return "" if default is None else str(default)


def metavar_of(info: FieldInfo) -> str:
    kind = _bare(info.annotation)
    if get_origin(kind) is Literal:
        return "|".join(map(str, get_args(kind)))
    if get_origin(kind) is dict:
        return "KEY=VALUE"
    return "PATH" if is_location(info) else {int: "N", float: "X", bool: ""}.get(kind, "TEXT")


def _parameters_of(declared: Any) -> Iterator[Parameter]:
    for name, info in fields_of(declared).items():
        kind, flag = _bare(info.annotation), flag_of(name)
        summary = " ".join((info.description or "").split())
        if not info.kw_only:
            text: Any = list[str] | None if get_origin(kind) in (tuple, dict) else str | None
            annotation: Any = Annotated[text, typer.Argument(help=summary, metavar=name.upper())]
        elif kind is bool and info.default is False:
            annotation = Annotated[bool | None, typer.Option(flag, help=summary)]
        elif kind is bool:
            option = typer.Option(f"{flag}/--no-{flag[2:]}", help=summary)
            annotation = Annotated[list[bool] | None, option]
        else:
            summary += f"  [default: {default}]" if (default := default_of(info)) else ""
            option = typer.Option(flag, help=summary, metavar=metavar_of(info))
            annotation = Annotated[list[str] | None, option]
        default_value = Parameter.empty if info.is_required() else None
        yield Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default_value)


def _values_from(flags: dict[str, Any], declared: Any) -> dict[str, Any]:
    """The flags that were given, with `key=value` pairs gathered."""
    values = {name: value for name, value in flags.items() if value not in (None, [])}
    for name, info in fields_of(declared).items():
        if name not in values:
            continue
        flag, shape = flag_of(name), get_origin(_bare(info.annotation))
        if shape is dict:
            values[name] = _pairs(flag, values[name])
        elif shape is not tuple and info.kw_only and isinstance(values[name], list):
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


class _Notes(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from eigenslide.core.progress import console

        console.print(self.format(record), soft_wrap=True)


class _Unsaid(logging.Filter):
    """Steps of one command may read the same table, and would each remark on it."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = (note := record.getMessage()) not in self._said
        self._said.add(note)
        return is_new


def _show_only_our_notes(*, once: bool) -> None:
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    handler = _Notes()
    if once:
        handler.addFilter(_Unsaid())
    notes = logging.getLogger("eigenslide")
    notes.setLevel(logging.INFO)
    notes.handlers, notes.propagate = [handler], False
