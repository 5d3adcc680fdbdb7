"""Telling a storage that fails from a bug, whichever library met it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from eigenslide.store.errors import JobError

# Lance raises OSError, ValueError or RuntimeError for one and the same failure.
_LANCE_IO = "LanceError(IO)"
_RUST_SOURCE = re.compile(r",? (?:location: )?\S+\.rs:\d+:\d+")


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
