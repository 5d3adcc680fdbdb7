"""Half-finished downloads and broken links, which stand for files that are not there yet."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from eigenslide.core.locations import is_remote

UNFINISHED = "unfinished"
"""The stamp of a slide that failed because a folder held only a trace of it."""

CONTROL_SUFFIXES = (".aria2", ".aspx", ".aspera-ckpt", ".lftp-pget-status")
"""These tools write to the final name, and keep such a file beside it until they are done."""

# Browsers, gdc-client, rclone, WinSCP, gsutil, the Hugging Face client and torrent clients.
_PARTIAL = re.compile(
    r"(?P<whole>[^.].*?)(\.[0-9a-f]{8}\.partial|_\.gstmp|\.(partial|part|crdownload|opdownload"
    r"|download|filepart|incomplete|!qb|!ut))",
    re.IGNORECASE,
)
# Other files are named like these too, so they count only around a name of the wanted kind.
_TEMPORARY = (
    re.compile(r"\.azDownload-[0-9a-f-]{36}-(?P<whole>.+)"),
    re.compile(r"\.(?!_)(?P<whole>.+\.\w+)\.[A-Za-z0-9]{6}"),  # rsync, and iCloud's placeholders
    re.compile(r"(?P<whole>[^.].*)\.([0-9a-fA-F]{8}|tmp)"),  # The AWS client, among others
)
_DOCUMENT = re.compile(
    r"\.(csv|tsv|txt|md|log|json|geojson|ya?ml|xml|html|pdf|docx?|xlsx?|parquet|parcel)$", re.I
)


class Unfinished(NamedTuple):
    whole_of: dict[str, str]
    """Each leftover of a download, with the path that the download is to have."""
    problems: dict[str, str]
    """Those of the latter that are not whole yet, each with the reason."""


def find_unfinished(sizes: Mapping[str, int], wanted: tuple[str, ...]) -> Unfinished:
    """Look through a listing's paths and sizes. `wanted` are the suffixes of the files sought."""
    found = Unfinished({}, {})
    for path in sizes:
        if whole := whole_path(path, wanted):
            found.whole_of[path] = whole
            if sizes.get(whole, 0) <= 0 or path.lower().endswith(CONTROL_SUFFIXES):
                reason = f"its download is unfinished, as {path!r} shows; finish it or remove that"
                found.problems.setdefault(whole, reason)
    return found


def whole_path(path: str, wanted: tuple[str, ...]) -> str | None:
    """The file that `path` is the unfinished download of, if it may be of the wanted kind."""
    folder, _, name = path.rpartition("/")
    if folder.endswith(f"/{name}.download"):  # Safari's bundle
        whole = folder.removesuffix(".download")
        return whole if may_be_wanted(whole) else None
    if name.lower().endswith(wanted) and not name.startswith("."):
        return None
    if name.lower().endswith(CONTROL_SUFFIXES):
        whole = path.rpartition(".")[0]
        return whole if whole.lower().endswith(wanted) else None
    if match := _PARTIAL.fullmatch(name):
        return f"{folder}/{match['whole']}" if may_be_wanted(match["whole"]) else None
    names = (match["whole"] for pattern in _TEMPORARY if (match := pattern.fullmatch(name)))
    return next((f"{folder}/{whole}" for whole in names if whole.lower().endswith(wanted)), None)


def may_be_wanted(name: str) -> bool:
    """A name such as `Unconfirmed 4711` or `batch2` could stand for any slides; a table's can't."""
    return not _DOCUMENT.search(name)


def broken_link(path: str) -> str | None:
    """What is wrong, if `path` is a link that leads nowhere."""
    link = Path(path)
    if is_remote(path) or not link.is_symlink() or link.exists():
        return None
    return (
        f"{path!r} is a broken link to {str(link.readlink())!r}; mount that disk, "
        "or mend or remove the link"
    )
