"""Declaring a setting once, for Python, the command line, study files and the reference page.

A verb's settings are one frozen dataclass. Fields before `KW_ONLY` are its positional arguments,
the rest are its flags, and the string under a field is its help. Modules that declare settings
import nothing heavy, because `--help` loads them all.
"""

import dataclasses
import os
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, field
from functools import wraps
from inspect import Parameter, Signature
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Self, dataclass_transform, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass
from pydantic.fields import FieldInfo

from eigenslide.core.errors import InputError, storage_errors

_MAX_PROBLEMS_SHOWN = 10
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 200, 200

_PATH_AS_TEXT = BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)

Location = Annotated[str, _PATH_AS_TEXT]
"""A path or a URI."""

FINEST_MPP, COARSEST_MPP = 0.01, 100
Mpp = Annotated[float, Field(ge=FINEST_MPP, le=COARSEST_MPP)]
"""A pixel size in µm, as a user may give it."""

OneOrMore = BeforeValidator(lambda v: v if isinstance(v, list | tuple) else (v,))
"""Lets `Annotated[tuple[T, ...], OneOrMore]` take a bare value. Its flag may be repeated."""

_STRICT = ConfigDict(
    extra="forbid",
    use_attribute_docstrings=True,
    allow_inf_nan=False,
    coerce_numbers_to_str=True,
    defer_build=True,
)


class Frozen(BaseModel):
    """A validated value that never changes."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def settings[S](cls: type[S]) -> type[S]:
    """Make `cls` a validated, frozen dataclass."""
    bases = (getattr(base, "__declared_fields__", {}) for base in reversed(cls.__bases__))
    inherited = {name: info for fields in bases for name, info in fields.items()}
    own = dict(dataclass(cls, frozen=True, config=_STRICT).__pydantic_fields__)
    # Pydantic reads the help under a class's own fields only, and drops it at the first use.
    for name, info in own.items():
        if name in inherited and not info.description:
            info.description = inherited[name].description
    cls.__declared_fields__ = own  # type: ignore[attr-defined]
    return cls


def fields_of(declared: Any) -> dict[str, FieldInfo]:
    """A settings class's fields: positional ones first, and those that every verb shares last."""
    shared = {"workspace", "store"}
    fields = declared.__declared_fields__.items()
    return dict(sorted(fields, key=lambda item: (bool(item[1].kw_only), item[0] in shared)))


def is_location(info: FieldInfo) -> bool:
    of_several = get_args(info.annotation) == (Location, ...)
    optional = get_args(info.annotation) == (Location, NoneType)
    return _PATH_AS_TEXT in info.metadata or optional or of_several


def values_of(given: object, declared: Any, **changed: object) -> dict[str, Any]:
    """The settings in `given` that `declared` also has, to hand on to another verb."""
    shared = {name: getattr(given, name) for name in fields_of(declared) if hasattr(given, name)}
    return shared | changed


def _signature_of(declared: Any) -> Signature:
    return Signature(
        [
            Parameter(
                name,
                Parameter.KEYWORD_ONLY if info.kw_only else Parameter.POSITIONAL_OR_KEYWORD,
                annotation=info.annotation,
                default=Parameter.empty
                if info.is_required()
                else info.get_default(call_default_factory=True),
            )
            for name, info in fields_of(declared).items()
        ]
    )


def given_once[S](pairs: Iterable[tuple[str, S]]) -> dict[str, S]:
    """Values by name. A name with two different values is refused, since one would be lost."""
    values: dict[str, S] = {}
    for name, value in pairs:
        if (first := values.setdefault(name, value)) != value:
            raise InputError(
                f"{name:.200} is given twice, as {_BRIEF.repr(first)} and {_BRIEF.repr(value)}; "
                "give it once"
            )
    return values


def validated[**P, S](declared: Callable[P, S], *args: P.args, **kwargs: P.kwargs) -> S:
    """Build settings, or raise an `InputError` that names each wrong one."""
    try:
        return declared(*args, **kwargs)
    except ValidationError as error:
        names = list(_signature_of(declared).parameters)
        problems = []
        for problem in error.errors()[:_MAX_PROBLEMS_SHOWN]:
            where = next(iter(problem["loc"]), "settings")
            name = names[where] if isinstance(where, int) else where
            if problem["type"] == "unexpected_keyword_argument":
                problems.append(f"there is no setting {name!r}; there are {', '.join(names)}")
            elif problem["type"] == "missing":
                problems.append(f"{name} is required")
            else:
                advice = problem["msg"].removeprefix("Value error, ")
                problems.append(f"{name} can't be {_BRIEF.repr(problem['input'])}: {advice}")
        raise InputError("; ".join(problems)) from None


def verb[**P, S, R](declared: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn a function of a settings object into one that takes the settings as arguments."""

    def decorate(run: Callable[[S], R]) -> Callable[P, R]:
        @wraps(run)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            with storage_errors():
                return run(validated(declared, *args, **kwargs))

        call.__signature__ = _signature_of(declared)  # type: ignore[attr-defined]
        return call

    return decorate


@settings
class WorkspaceSettings:
    """What every verb takes."""

    _: KW_ONLY
    workspace: Location = "eigenslide-workspace"
    """Folder for the store, MLflow's database, search state and reports."""
    store: Location | None = None
    """Path or s3:// URI of the feature store, if not the workspace's own."""


@dataclasses.dataclass(frozen=True)
class Workspace:
    """One study's folder. The store may lie elsewhere."""

    root: Path
    store_uri: str

    @classmethod
    def of(cls, settings: WorkspaceSettings) -> Self:
        root = Path(settings.workspace).expanduser().resolve()
        return cls(root, settings.store or str(root / "store"))

    def folder(self, name: str) -> Path:
        """A subfolder, made on first use."""
        path = self.root / name
        path.mkdir(parents=True, exist_ok=True)
        return path


def cache_folder(name: str) -> Path:
    """A folder on this node for what can be made again, such as converted encoders."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("EIGENSLIDE_CACHE") or caches / "eigenslide") / name
    path.mkdir(parents=True, exist_ok=True)
    return path
