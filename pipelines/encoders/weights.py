"""Weights files: found at a path, on S3 or on the hub, and kept on each node under their hash.

The same cache keeps all else that is slow to make from them, such as a converted network.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from pyarrow import fs

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import absolute, filesystem, is_remote
from eigenslide.core.settings import cache_folder
from eigenslide.store.recipe import Encoding

HUB_PREFIX = "hf-hub:"
_MAX_HUB_WAIT_S = 86_400

WEIGHTS_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".pth.tar")


def locate_weights(location: str) -> str:
    """The weights file that a file's or a folder's path or URI means."""
    uri = absolute(location)
    found = file_info(uri)
    if found.is_file:
        return uri
    if found.type != fs.FileType.Directory:
        raise InputError(f"there are no weights at {uri!r}; check the path")
    system, path = filesystem(uri)
    names = sorted(file.base_name for file in system.get_file_info(fs.FileSelector(path)))
    usual = [name for name in WEIGHTS_FILE_NAMES if name in names]
    candidates = usual[:1] or [name for name in names if name.endswith(WEIGHTS_SUFFIXES)]
    if len(candidates) != 1:
        raise InputError(
            f"{uri!r} should hold one weights file, such as model.safetensors, but holds "
            f"{some_of(candidates) or 'none'}; name the file, and merge shards into one"
        )
    return f"{uri}/{candidates[0]}"


def fetch_weights(source: str) -> Path:
    """This node's copy of the weights. The file's name is its SHA-256."""
    if source.startswith(HUB_PREFIX):
        original = _download_pinned(source).resolve()
        key = _key_of(file_stamp(str(original)))
        folder = cached_folder("weights", key, lambda new: _link(original, new))
    else:
        folder = cached_folder(
            "weights", _key_of(file_stamp(source)), lambda new: _copy(source, new)
        )
    return next(folder.iterdir())


def weights_of(encoding: Encoding) -> Path:
    """The very weights that `encoding` names, from this node's cache or else from their source."""
    for copy in cache_folder("weights").glob("*/*"):
        if copy.name == encoding.weights_sha256 and not copy.parent.suffix and copy.exists():
            return copy
    source = encoding.source
    if not source.startswith(HUB_PREFIX) and not file_info(source).is_file:
        raise InputError(
            f"the weights of encoder {encoding.name!r} are not at {source!r} on this machine; "
            "pass --weights with a path that every node has, or an s3:// URI"
        )
    return fetch_matching(encoding, source)


def fetch_matching(encoding: Encoding, source: str) -> Path:
    """Fetch weights, and refuse any but those that `encoding` names."""
    copy = fetch_weights(source)
    if copy.name != encoding.weights_sha256:
        raise InputError(
            f"{source!r} holds other weights than encoder {encoding.name!r} had (SHA-256 "
            f"{copy.name[:12]}, not {encoding.weights_sha256[:12]}); pass the original as --weights"
        )
    return copy


def copy_weights(encoding: Encoding, folder: Path) -> None:
    """Write a folder that `locate_weights` takes. The file's name says its format."""
    folder.mkdir()
    name = (
        WEIGHTS_FILE_NAMES[0] if encoding.source.endswith(".safetensors") else WEIGHTS_FILE_NAMES[1]
    )
    shutil.copyfile(weights_of(encoding), folder / name)


def file_info(uri: str) -> fs.FileInfo:
    """Type and size of what lies at a path or an s3:// URI."""
    system, path = filesystem(uri)
    try:
        return system.get_file_info(path)
    except OSError as error:
        raise InputError(f"can't reach {uri!r} ({error}); check its permissions") from None


def file_stamp(uri: str) -> list[object]:
    """Facts that change whenever a file does, and cost nothing to read."""
    found = file_info(uri)
    if found.is_file and not is_remote(uri):
        # A copy can keep the size and the modification time, but not the change time.
        return [uri, found.size, found.mtime_ns, Path(uri).stat().st_ctime_ns]
    return [uri, found.size, found.mtime_ns]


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


def hub_file(repository: str, file_name: str) -> Path | None:
    """A file of `OWNER/REPO[@REVISION]` in the hub's cache, or None if it has no such file."""
    from huggingface_hub import constants, errors, hf_hub_download

    # Users of a mirror often set a timeout of years, which overflows in the hub's HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_WAIT_S)
    hub_id, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(hub_id, file_name, revision=revision or None))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(
            f"encoder {hub_id!r} is gated; ask for access at https://huggingface.co/{hub_id}, "
            "then set HF_TOKEN on every node or run `hf auth login`, or pass --weights FILE"
        ) from None
    except errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError:
        raise InputError(
            f"{repository!r} is neither a local encoder nor on the Hugging Face hub; "
            "check the spelling, and set HF_TOKEN if it is private"
        ) from None
    except errors.LocalEntryNotFoundError:
        raise InputError(
            f"encoder {hub_id!r} is not in this machine's cache, and the hub can't be reached; "
            f"run `hf download {hub_id} --local-dir FOLDER` where it can, and pass --weights FOLDER"
        ) from None
    except Exception as error:  # each of the hub's HTTP clients has errors of its own
        raise InputError(
            f"can't download encoder {hub_id!r} ({error}); try again, or pass --weights FILE"
        ) from None


def pinned_source(repository: str, file_names: Sequence[str]) -> str:
    """`hf-hub:OWNER/REPO@COMMIT/FILE` for the first of these files that the repository has."""
    from huggingface_hub import constants, try_to_load_from_cache

    hub_id, _, revision = repository.partition("@")
    if constants.HF_HUB_OFFLINE:
        # Offline, a file that the repository lacks looks like one that was never downloaded.
        file_names = [
            name
            for name in file_names
            if isinstance(try_to_load_from_cache(hub_id, name, revision=revision or None), str)
        ] or file_names
    for name in file_names:
        if path := hub_file(repository, name):
            commit = path.parents[name.count("/")].name
            return f"{HUB_PREFIX}{hub_id}@{commit}/{name}"
    raise InputError(
        f"{hub_id!r} holds none of {', '.join(file_names)}; pass its weights as --weights FILE"
    )


def _download_pinned(source: str) -> Path:
    """The file that `pinned_source` named."""
    hub_id, _, rest = source.removeprefix(HUB_PREFIX).partition("@")
    commit, _, name = rest.partition("/")
    if path := hub_file(f"{hub_id}@{commit}", name):
        return path
    raise InputError(f"{hub_id!r} no longer holds {name}; pass a copy as --weights FILE")


def cached_folder(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    """The folder that `make` filled for this key.

    Processes that ask at once wait for the first. The folder appears by a rename, so one that a
    killed process left half full is never read, and the next attempt clears it.
    """
    folder = cache_folder(kind) / key
    if folder.exists():
        return folder
    from filelock import FileLock

    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def cached_text(kind: str, key: str, compute: Callable[[], str]) -> str:
    """The text that `compute` gave for this key."""
    folder = cached_folder(kind, key, lambda new: (new / "text").write_text(compute(), "utf-8"))
    return (folder / "text").read_text("utf-8")


def _key_of(*facts: object) -> str:
    """A key that changes with any of the facts."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def build_key(*facts: object) -> str:
    """A key that also changes with this package's code and the libraries that build networks."""
    return _key_of(_code_and_libraries(), *facts)


@cache
def _code_and_libraries() -> list[str]:
    files = sorted(p for p in Path(__file__).parent.iterdir() if p.suffix in (".py", ".toml"))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files] + [
        f"{name} {installed.version}"
        for name in ("openvino", "timm", "torch", "transformers")
        for installed in metadata.distributions(name=name)
    ]
