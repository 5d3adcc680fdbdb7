"""Paths and s3:// URIs behind one file system interface.

Credentials are left to each library's AWS chain, which renews those that expire.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from pyarrow import fs

from eigenslide.core.errors import InputError

_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "HOME")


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


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, it raises where it can't tell, as in a folder that it may not enter."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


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
    """One endpoint and one region for Lance and pyarrow, which would each look for their own."""
    if not is_remote(uri):
        return {}
    options = s3_settings()
    if "endpoint" in options:
        return {"allow_http": "true", "region": "us-east-1", **options}
    return options or {"region": _region_of(uri.removeprefix("s3://").partition("/")[0])}


def s3_settings() -> dict[str, str]:
    """The endpoint and region that the AWS variables give, or else the AWS profile."""
    profile = _profile(*map(os.environ.get, _PROFILE_VARIABLES))
    # Without keys the metadata service may hold an instance role; with them it has nothing to add.
    if os.environ.get("AWS_ACCESS_KEY_ID") or "aws_access_key_id" in profile:
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    found = {
        "endpoint": _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        or profile.get("endpoint_url"),
        "region": _first_set("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
    }
    return {name: value for name, value in found.items() if value}


def _first_set(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


@cache
def _profile(*_variables: str | None) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        return dict(Session().get_scoped_config())
    except BotoCoreError as error:
        raise InputError(f"can't use the AWS profile ({error}); check AWS_PROFILE") from None


@cache
def _region_of(bucket: str) -> str:
    return str(fs.resolve_s3_region(bucket))


@cache
def _s3(endpoint: str | None, region: str | None) -> fs.FileSystem:
    return fs.S3FileSystem(endpoint_override=endpoint, region=region)
