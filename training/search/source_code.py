"""Digests of the code behind cached fits and summaries, so that an edit outdates them."""

import hashlib
import sys
from functools import cache
from pathlib import Path

from eigenslide.store.layout import short_hash

_TRAINING = Path(__file__).parent.parent
_FROM_TILES_TO_FITS = (
    "aggregators/**/*.py",
    "evaluation/bag_size.py",
    "search/fits.py",
    "search/summaries.py",
    "wide_bags.py",
)


def code_key(*classes: type) -> str:
    """Covers all of our aggregators, and the modules that define these classes and their bases."""
    modules = {ancestor.__module__ for each in classes for ancestor in each.__mro__}
    not_the_users = {"eigenslide", *sys.stdlib_module_names}
    theirs = [name for name in sorted(modules) if name.partition(".")[0] not in not_the_users]
    files = (getattr(sys.modules.get(name), "__file__", None) for name in theirs)
    return short_hash(_our_key(), [_content_key(Path(file)) for file in files if file])


@cache
def _our_key() -> str:
    paths = (path for pattern in _FROM_TILES_TO_FITS for path in sorted(_TRAINING.glob(pattern)))
    return short_hash([_content_key(path) for path in paths])


def _content_key(path: Path) -> str:
    """A module inside a zipped package has no file of its own, so its archive stands for it."""
    file = next(place for place in (path, *path.parents) if place.exists())
    return hashlib.sha256(file.read_bytes() if file.is_file() else b"").hexdigest()
