"""Weights files: found at a path, on S3 or on the hub, and kept on each node under their hash."""

import hashlib
import shutil
from pathlib import Path

from pyarrow import fs

from eigenslide.pipelines.encoders import hub
from eigenslide.pipelines.encoders.cache import digest, made_once
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.locations import absolute, filesystem, is_remote
from eigenslide.store.recipe import Encoding
from eigenslide.store.workspace import cache_folder

USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".pth.tar")


def info(uri: str) -> fs.FileInfo:
    """Type and size of what lies at a path or an s3:// URI."""
    system, path = filesystem(uri)
    try:
        return system.get_file_info(path)
    except OSError as error:
        raise InputError(f"can't reach {uri!r} ({error}); check its permissions") from None


def stamp(uri: str) -> list[object]:
    """Facts that change whenever a file does, and cost nothing to read."""
    found = info(uri)
    if found.is_file and not is_remote(uri):
        # A copy can keep the size and the modification time, but not the change time.
        return [uri, found.size, found.mtime_ns, Path(uri).stat().st_ctime_ns]
    return [uri, found.size, found.mtime_ns]


def locate(location: str) -> str:
    """The weights file that a file's or a folder's path or URI means."""
    uri = absolute(location)
    found = info(uri)
    if found.is_file:
        return uri
    if found.type != fs.FileType.Directory:
        raise InputError(f"there are no weights at {uri!r}; check the path")
    system, path = filesystem(uri)
    names = sorted(file.base_name for file in system.get_file_info(fs.FileSelector(path)))
    usual = [name for name in USUAL_NAMES if name in names]
    candidates = usual[:1] or [name for name in names if name.endswith(SUFFIXES)]
    if len(candidates) != 1:
        raise InputError(
            f"{uri!r} should hold one weights file, such as model.safetensors, but holds "
            f"{some_of(candidates) or 'none'}; name the file, and merge shards into one"
        )
    return f"{uri}/{candidates[0]}"


def fetch(source: str) -> Path:
    """This node's copy of the weights. The file's name is its SHA-256."""
    if source.startswith(hub.PREFIX):
        original = hub.download_source(source).resolve()
        key = digest(stamp(str(original)))
        folder = made_once("weights", key, lambda new: _link(original, new))
    else:
        folder = made_once("weights", digest(stamp(source)), lambda new: _copy(source, new))
    return next(folder.iterdir())


def weights_of(encoding: Encoding) -> Path:
    """The very weights that `encoding` names, from this node's cache or else from their source."""
    for copy in cache_folder("weights").glob("*/*"):
        if copy.name == encoding.weights_sha256 and not copy.parent.suffix and copy.exists():
            return copy
    source = encoding.source
    if not source.startswith(hub.PREFIX) and not info(source).is_file:
        raise InputError(
            f"the weights of encoder {encoding.name!r} are not at {source!r} on this machine; "
            "pass --weights with a path that every node has, or an s3:// URI"
        )
    return fetch_matching(encoding, source)


def copy_weights(encoding: Encoding, folder: Path) -> None:
    """Write a folder that `locate` takes. A file's name says which of two formats it has."""
    folder.mkdir()
    name = USUAL_NAMES[0] if encoding.source.endswith(".safetensors") else USUAL_NAMES[1]
    shutil.copyfile(weights_of(encoding), folder / name)


def fetch_matching(encoding: Encoding, source: str) -> Path:
    """Fetch weights, and refuse any but those that `encoding` names."""
    copy = fetch(source)
    if copy.name != encoding.weights_sha256:
        raise InputError(
            f"{source!r} holds other weights than encoder {encoding.name!r} had (SHA-256 "
            f"{copy.name[:12]}, not {encoding.weights_sha256[:12]}); pass the original as --weights"
        )
    return copy


def _copy(source: str, folder: Path) -> None:
    system, path = filesystem(source)
    copy = folder / "copy"
    try:
        with system.open_input_file(path) as stream, copy.open("wb") as file:
            shutil.copyfileobj(stream, file, 16 << 20)
    except OSError as error:
        raise InputError(
            f"can't copy {source!r} to {folder.parent} ({error}); check permissions and free "
            "space, or set EIGENSLIDE_CACHE to another folder"
        ) from None
    copy.rename(folder / _sha256(copy))


def _link(original: Path, folder: Path) -> None:
    (folder / _sha256(original)).symlink_to(original)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
