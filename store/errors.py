"""The errors that a user can act on. Each message names the thing, the cause and the fix."""

from collections.abc import Iterable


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
