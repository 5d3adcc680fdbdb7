"""Whether an error is one slide's, or the storage's, where every other slide would meet it too."""

import errno
from pathlib import Path

from pyarrow import fs

from eigenslide.pipelines.embedding.work import failed
from eigenslide.store.errors import EigenslideError, SlideError
from eigenslide.store.locations import filesystem, is_remote
from eigenslide.store.outages import outage
from eigenslide.store.records import SlideRecord

_NODE_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
# What S3 says of one object: that it is locked or archived, or was replaced during the read.
_ABOUT_ONE_OBJECT = ("ACCESS_DENIED", "INVALID_OBJECT_STATE", "InvalidRange")


def blame(record: SlideRecord, error: Exception) -> SlideRecord:
    """The record of a slide that raised `error`. Errors of other causes are raised again."""
    if isinstance(error, EigenslideError) and not isinstance(error, SlideError):
        raise error
    if cause := _general_cause(error) or _folder_is_gone(record.source):
        raise outage(f"the storage failed while {record.source} was read", cause) from error
    if isinstance(error, SlideError):
        return failed(record, str(error))
    return failed(record, f"it can't be read ({type(error).__name__}: {error})")


def _general_cause(error: BaseException | None) -> OSError | None:
    while error is not None:
        if isinstance(error, OSError) and (
            error.errno in _NODE_IS_FULL
            or ("AWS Error" in str(error) and not any(s in str(error) for s in _ABOUT_ONE_OBJECT))
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


def _folder_is_gone(uri: str) -> str | None:
    """A mount that dropped, or keys that were revoked, take the slide's neighbours with it."""
    files, path = filesystem(uri)
    folder = Path(path).parent
    try:
        if is_remote(uri):
            present = files.get_file_info(str(folder)).type != fs.FileType.NotFound
        else:
            present = any(folder.iterdir())
    except OSError as error:
        return str(error)
    return None if present else "its folder is now empty"
