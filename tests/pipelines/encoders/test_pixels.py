import subprocess
import sys

import numpy as np
import pytest

from eigenslide.core.errors import InputError, SlideError
from eigenslide.pipelines.encoders import resolve_encoder
from eigenslide.store import Recipe
from eigenslide.store.layout import storable


def test_pixels_pass_unchanged_and_without_torch():
    script = """
import sys
import numpy as np
from eigenslide.pipelines.encoders import encoder_for, load_encoder, resolve_encoder
spec = encoder_for(resolve_encoder("pixels", tile_px=27).encoding)
tiles = np.random.default_rng(0).integers(256, size=(2, 27, 27, 3), dtype=np.uint8)
vectors = load_encoder(spec, device="cpu", precision="auto", threads=1).encode(tiles)
assert np.array_equal(vectors, tiles.reshape(2, spec.width))
assert not {"torch", "openvino"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("options", [{"pooling": "mean"}, {"weights": "a.pt"}, {"tile_px": 4096}])
def test_options_that_cannot_apply_are_refused(options):
    with pytest.raises(InputError, match="--encoder pixels"):
        resolve_encoder("pixels", **options)


@pytest.mark.parametrize("value", [0.5, -1, 256, np.nan])
def test_what_is_no_pixel_is_not_rounded_into_one(value):
    with pytest.raises(SlideError, match="0 to 255"):
        storable(np.full((1, 3), value), Recipe(width=3, holds="pixels"))
