"""The `eigenslide` command. Its flags are derived from each verb's settings."""

import gc
import inspect
import json
import logging
import pkgutil
import signal
import sys
import warnings
from contextlib import redirect_stdout
from typing import Annotated, Any, NoReturn

import typer

from eigenslide.cli.commands import COMMANDS, GROUPS, Command
from eigenslide.cli.flags import parameters_of, values_from
from eigenslide.store.errors import EigenslideError, JobError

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

    signature = inspect.Signature([*parameters_of(command.settings), _JSON_FLAG])
    callback.__signature__ = signature  # type: ignore[attr-defined]
    callback.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    return callback


def _run(command: Command, flags: dict[str, Any], *, as_json: bool) -> None:
    _show_only_our_notes(once=not command.keeps_log)
    try:
        with redirect_stdout(sys.stderr):
            result = pkgutil.resolve_name(command.verb)(**values_from(flags, command.settings))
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


class _Notes(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from eigenslide.store.progress import console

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
