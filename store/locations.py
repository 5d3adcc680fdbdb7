"""Paths and s3:// URIs behind one file system interface."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

from pyarrow import fs

from eigenslide.store.errors import InputError
from eigenslide.store.s3_settings import options_for


def is_remote(uri: str) -> bool:
    return "://" in uri


def absolute(uri: str) -> str:
    """The form of a location that means the same in every process."""
    if not is_remote(uri):
        return os.path.abspath(Path(uri).expanduser())  # noqa: PTH100 (a link keeps its own name)
    if not uri.startswith("s3://"):
        raise InputError(f"can't reach {uri!r}; give a path or an s3:// URI")
    return uri.rstrip("/")


def filesystem(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds `uri`, and the path within it."""
    uri = absolute(uri)
    if not is_remote(uri):
        return fs.LocalFileSystem(), uri
    options = storage_options(uri)
    return _s3(options.get("endpoint"), options.get("region")), uri.removeprefix("s3://")


def read_file(uri: str) -> bytes | None:
    """A file's content, or None if there is no such file."""
    files, path = filesystem(uri)
    try:
        with files.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())
    except FileNotFoundError:
        return None


def write_file(uri: str, content: bytes) -> None:
    """Write a file that readers see whole or not at all."""
    files, path = filesystem(uri)
    if is_remote(uri):
        with files.open_output_stream(path, compression=None) as stream:
            stream.write(content)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def list_files(uri: str) -> list[fs.FileInfo]:
    """Every file under a folder, if it exists."""
    files, path = filesystem(uri)
    entries = files.get_file_info(fs.FileSelector(path, recursive=True, allow_not_found=True))
    return [entry for entry in entries if entry.is_file]


def remove_file(uri: str) -> None:
    files, path = filesystem(uri)
    with suppress(FileNotFoundError):
        files.delete_file(path)


def remove_folder(uri: str) -> None:
    """Remove a folder with all that it holds, if it exists."""
    files, path = filesystem(uri)
    with suppress(FileNotFoundError):
        files.delete_dir(path)


def storage_options(uri: str) -> dict[str, str]:
    """Endpoint and region, in the form that Lance takes."""
    return options_for(uri.removeprefix("s3://").partition("/")[0]) if is_remote(uri) else {}


@cache
def _s3(endpoint: str | None, region: str | None) -> fs.FileSystem:
    return fs.S3FileSystem(endpoint_override=endpoint, region=region)
