"""A cheap hash of what a slide holds, whatever its files are called."""

import hashlib

from eigenslide.pipelines.sources.listing import each
from eigenslide.pipelines.sources.records import SlideSource
from eigenslide.store.errors import SlideError
from eigenslide.store.locations import filesystem, is_remote

_SAMPLES = 64
_SAMPLE_BYTES = 2**15
_WHOLE_BYTES = 2**22


def content_digest(source: SlideSource) -> str:
    """The content's hash, then `+` and a hash of the pixel size, regions or places applied to it.

    Copies share the first part (`identifiers.content_of`). A file over 4 MB is sampled, so a small
    edit that keeps its size can be missed.
    """
    files = source.tile_files or (source.uri, *source.companions)
    hashes = each(_hash_file, files, remote=len(files) > 1 and is_remote(source.uri))
    content = hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]
    applied = (
        source.mpp,
        source.regions_uri and _hash_file(source.regions_uri),
        source.tile_coords and sorted(zip(source.tile_coords, hashes, strict=True)),
    )
    if not any(applied):
        return content
    return f"{content}+{hashlib.sha256(repr(applied).encode()).hexdigest()[:16]}"


def _hash_file(uri: str) -> bytes:
    system, path = filesystem(uri)
    try:
        with system.open_input_file(path) as file:
            size = file.size()
            digest = hashlib.sha256(str(size).encode())
            if size <= _WHOLE_BYTES:
                digest.update(file.read())
            else:
                for sample in range(_SAMPLES):
                    start = sample * (size - _SAMPLE_BYTES) // (_SAMPLES - 1)
                    digest.update(file.read_at(_SAMPLE_BYTES, start))
    except OSError as error:
        raise SlideError(f"can't read {uri!r}: {error}") from None
    return digest.digest()
