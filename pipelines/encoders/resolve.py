"""From what the user typed, or what a model remembers, to an encoder that any node can load."""

import json
from pathlib import Path
from typing import Final

from eigenslide.core.errors import InputError
from eigenslide.core.locations import absolute, is_remote
from eigenslide.core.settings import Frozen
from eigenslide.pipelines.encoders.finetuned import PROBABILITIES, WEIGHTS_FILE, stored_encoding
from eigenslide.pipelines.encoders.records import find_record
from eigenslide.pipelines.encoders.weights import (
    WEIGHTS_SUFFIXES,
    build_key,
    cached_text,
    fetch_matching,
    fetch_weights,
    file_stamp,
    locate_weights,
    weights_of,
)
from eigenslide.store.recipe import Encoding

POOLINGS = ("model", "class", "mean", "class+mean", "none")

PIXELS: Final = "pixels"
"""The encoder that encodes nothing, for networks that train on tiles end to end."""
_MAX_PIXELS_TILE_PX = 2048


class EncoderSpec(Frozen):
    """An encoder whose weights were found and fit their network."""

    encoding: Encoding
    width: int


def resolve_encoder(
    name: str, *, weights: str | None = None, pooling: str | None = None, tile_px: int = 224
) -> EncoderSpec:
    """Look up a catalogue name, a timm name, a hub id, or a local folder or weights file.

    `weights` replaces the encoder's own. The answer is remembered until a local file changes, so
    a hub encoder stays at the commit that this machine first saw. Only `pixels` uses `tile_px`.
    """
    if name == PIXELS:
        if weights or pooling:
            raise InputError("--encoder pixels has no network; leave out --weights and --pooling")
        return _spec(_pixel_encoding(tile_px))
    if pooling not in (None, PROBABILITIES, *POOLINGS):
        raise InputError(f"there is no pooling {pooling!r}; there are {', '.join(POOLINGS)}")
    location = absolute(name) if _is_location(name) else None
    source = locate_weights(given) if (given := weights or location) else None

    def look_up() -> str:
        from eigenslide.pipelines.encoders.describe import describe

        if source and (stored := stored_encoding(fetch_weights(source), pooling=pooling)):
            place = {"name": name, "source": source, "weights_sha256": fetch_weights(source).name}
            return stored.model_copy(update=place).model_dump_json()
        if pooling == PROBABILITIES:
            raise InputError(f"encoder {name!r} gives no probabilities; run finetune or probe")
        blueprint, found = describe(name, location=location, source=source)
        return Encoding(
            name=name,
            source=found,
            library=blueprint.library,
            architecture=blueprint.architecture,
            options=json.dumps(blueprint.options, sort_keys=True),
            stage=blueprint.stage,
            weights_sha256=fetch_weights(found).name,
            input_px=blueprint.input_px,
            crop_px=blueprint.crop_px,
            mean=blueprint.mean,
            std=blueprint.std,
            pooling=pooling or blueprint.pooling,
        ).model_dump_json()

    key = build_key(name, pooling, _stamps(location), _stamps(source))
    return _spec(Encoding.model_validate_json(cached_text("names", key, look_up)))


def encoder_for(encoding: Encoding, *, weights: str | None = None) -> EncoderSpec:
    """The encoder of a recipe. `weights` says where its weights are now, if they have moved."""
    if encoding.library == PIXELS:
        return _spec(encoding)
    if weights:
        encoding = encoding.model_copy(update={"source": locate_weights(weights)})
        fetch_matching(encoding, encoding.source)
    else:
        weights_of(encoding)
    return _spec(encoding)


def _pixel_encoding(tile_px: int) -> Encoding:
    if tile_px > _MAX_PIXELS_TILE_PX:
        raise InputError(
            f"--encoder pixels stores tiles of up to {_MAX_PIXELS_TILE_PX} px, not {tile_px}; "
            "lower --tile-px"
        )
    return Encoding(
        name=PIXELS,
        library=PIXELS,
        architecture="rgb",
        weights_sha256="",
        input_px=tile_px,
        mean=(0, 0, 0),
        std=(1, 1, 1),
        pooling="none",
    )


def _spec(encoding: Encoding) -> EncoderSpec:
    if encoding.library == PIXELS:
        return EncoderSpec(encoding=encoding, width=3 * encoding.input_px**2)

    def measure() -> str:
        from eigenslide.pipelines.encoders.build import build_network, output_width

        return str(output_width(build_network(encoding), encoding))

    width = cached_text("widths", build_key(encoding.identity()), measure)
    return EncoderSpec(encoding=encoding, width=int(width))


def _is_location(name: str) -> bool:
    if find_record(name):
        return False
    if is_remote(name) or name.startswith(("/", ".", "~")):
        return True
    # A folder of results may well be named after a timm model, so a bare name needs more than that.
    path = Path(name)
    if "/" in name:
        return path.exists() or name.endswith(WEIGHTS_SUFFIXES)
    return any(each.is_file() for each in (path, path / "config.json", path / WEIGHTS_FILE))


def _stamps(uri: str | None) -> list[list[object]]:
    """Stamps of a file or folder, and of every file that may describe it."""
    if uri is None:
        return []
    folders = (uri, uri.rpartition("/")[0])
    names = ("config.json", "preprocessor_config.json")
    return [
        file_stamp(uri),
        *(file_stamp(f"{folder}/{name}") for folder in folders for name in names),
    ]
