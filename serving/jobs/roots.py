"""The folders and prefixes under which a request may name slides."""

from collections.abc import Iterable
from pathlib import Path

from eigenslide.store.errors import InputError
from eigenslide.store.locations import absolute, is_remote

_LONGEST_NAME_BYTES = 255


class OutsideRootsError(InputError):
    pass


class Roots:
    def __init__(self, roots: Iterable[str]) -> None:
        given = [absolute(root) for root in roots]
        if absent := [root for root in given if not is_remote(root) and not Path(root).is_dir()]:
            raise InputError(f"--slide-root {absent[0]!r} is not a folder")
        self._given = given
        self._real = [root if is_remote(root) else str(Path(root).resolve()) for root in given]

    def admit(self, named: str) -> str:
        """The URI to open. A relative path starts from the first root, and links are followed."""
        if not self._given:
            raise OutsideRootsError(
                "this server takes slides by upload only; start it with --slide-root to name them"
            )
        uri = named if is_remote(named) or named.startswith("/") else f"{self._given[0]}/{named}"
        uri = uri.rstrip("/")
        if not any(f"{_real(uri)}/".startswith(f"{root.rstrip('/')}/") for root in self._real):
            raise OutsideRootsError(f"{named!r} is outside the server's slide roots")
        return uri


def _real(uri: str) -> str | None:
    parts = uri.removeprefix("s3://").removeprefix("/").split("/")
    if "\0" in uri or any(p in ("", "..") or len(p.encode()) > _LONGEST_NAME_BYTES for p in parts):
        return None
    if is_remote(uri):
        return None if "." in parts else uri
    try:
        return str(Path(uri).resolve())
    except (OSError, RuntimeError):
        return None
