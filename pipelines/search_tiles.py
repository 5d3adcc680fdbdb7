"""The verb `store search`."""

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.encoders import encoder_for, load_encoder
from eigenslide.pipelines.finetuned_places import kept_in
from eigenslide.pipelines.slides import estimate_file_stain, read_tile_files
from eigenslide.store.errors import InputError
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.locations import absolute
from eigenslide.store.recipe import Frozen
from eigenslide.store.settings import verb
from eigenslide.store.similar import Match, ensure_index, similar_tiles, stored_vector
from eigenslide.store.upkeep.settings import SearchSettings


class Matches(Frozen):
    matches: list[Match]


@verb(SearchSettings)
def store_search(settings: SearchSettings) -> Matches:
    """The tiles most like a stored tile or an image, across the cohort."""
    features = FeatureStore.of(settings).open(settings.features)
    if features.recipe.holds == "pixels":
        raise InputError(f"{features.name!r} holds pixels; search a set that an encoder made")
    match settings.image, settings.slide, settings.x, settings.y:
        case str(image), None, None, None:
            vector = _encoded(image, features, settings.weights)
        case None, str(slide_id), int(x), int(y):
            vector = stored_vector(features, slide_id, x, y)
        case _:
            raise InputError("say where to start: --image FILE, or --slide ID with --x and --y")
    ensure_index(features)
    matches = similar_tiles(
        features,
        vector,
        top=settings.top,
        only_patients=settings.only_patient,
        only_slides=settings.only_slide,
        not_patients=settings.not_patient,
    )
    return Matches(matches=matches)


def _encoded(image: str, features: FeatureSet, weights: str | None) -> NDArray[np.floating]:
    tiling, encoding = features.recipe.tiling, features.recipe.encoding
    if tiling is None or encoding is None:
        raise InputError(f"{features.name!r} was imported, so it has no encoder; use --slide")
    files, size = [absolute(image)], encoding.input_px
    batches = read_tile_files(files, estimate_file_stain(files, tiling), sizes=[size])
    pixels = next((batch.pixels[size] for batch in batches if len(batch.index)), None)
    if pixels is None:
        raise InputError(f"can't read {image!r} as a tile; give a JPEG, PNG or TIFF image")
    spec = encoder_for(encoding, weights=weights or kept_in(features.store_uri, features.recipe))
    return np.asarray(
        load_encoder(spec, device="cpu", precision="fp32", threads=1).encode(pixels)[0]
    )
