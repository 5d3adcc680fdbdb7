"""The errors that a user can act on. Each message names the thing, the cause and the fix."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Lance raises OSError, ValueError or RuntimeError for one and the same failure.
_LANCE_IO = "LanceError(IO)"
_RUST_SOURCE = re.compile(r",? (?:location: )?\S+\.rs:\d+:\d+")


class EigenslideError(Exception):
    """A failure that the command line shows without a traceback."""


class InputError(EigenslideError):
    """A setting, table or file is wrong. Nothing was changed."""


class NotFoundError(InputError):
    """There is nothing of the name that was given."""


class SlideError(EigenslideError):
    """One slide can't be used. The job records the reason and goes on."""


class JobError(EigenslideError):
    """The storage or the cluster failed. What was committed is intact, and a rerun resumes."""


def some_of(values: Iterable[object], *, most: int = 5) -> str:
    """Quote the first few values for a message: `'a', 'b' and 12 more`."""
    quoted = [repr(str(value)) for value in values]
    shown = ", ".join(quoted[:most])
    return shown if len(quoted) <= most else f"{shown} and {len(quoted) - most:,} more"


@contextmanager
def storage_errors() -> Iterator[None]:
    """Raise a full disk or an outage as a `JobError`. A wrong path keeps its own error."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        if type(error) is OSError or _LANCE_IO in str(error):
            raise outage("the storage failed", error) from error
        raise


def outage(what: str, cause: object) -> JobError:
    reason = _RUST_SOURCE.sub("", str(cause).partition("\n")[0]).removeprefix(f"{_LANCE_IO}: ")
    return JobError(f"{what} ({reason}). Finished work is kept; fix that and run this again")
