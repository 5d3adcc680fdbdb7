"""Paths and s3:// URIs behind one file system interface."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

from pyarrow import fs

from eigenslide.store.errors import InputError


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
    """Endpoint and region from the usual AWS variables. Credentials follow the usual chain."""
    if not is_remote(uri):
        return {}
    options = {}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint:
        options = {"endpoint": endpoint, "allow_http": "true", "region": "us-east-1"}
    if region:
        options["region"] = region
    # Without keys the metadata service may hold an instance role; with them it has nothing to add.
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return options


@cache
def _s3(endpoint: str | None, region: str | None) -> fs.FileSystem:
    return fs.S3FileSystem(endpoint_override=endpoint, region=region)
