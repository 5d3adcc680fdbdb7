"""What is slow to make, made once on each node."""

import hashlib
import json
import shutil
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path

from eigenslide.store.workspace import cache_folder


def made_once(kind: str, key: str, make: Callable[[Path], object]) -> Path:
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


def remembered(kind: str, key: str, compute: Callable[[], str]) -> str:
    """The text that `compute` gave for this key."""
    folder = made_once(kind, key, lambda new: (new / "text").write_text(compute(), "utf-8"))
    return (folder / "text").read_text("utf-8")


def digest(*facts: object) -> str:
    """A key that changes with any of the facts."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def build_key(*facts: object) -> str:
    """A key that also changes with this package's code and the libraries that build networks."""
    return digest(_code_and_libraries(), *facts)


@cache
def _code_and_libraries() -> list[str]:
    files = sorted(p for p in Path(__file__).parent.iterdir() if p.suffix in (".py", ".toml"))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files] + [
        f"{name} {installed.version}"
        for name in ("openvino", "timm", "torch", "transformers")
        for installed in metadata.distributions(name=name)
    ]
