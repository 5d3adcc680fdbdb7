"""Random slides to put straight into a store."""

import numpy as np

from eigenslide.store import Recipe, SlideRecord

RECIPE = Recipe(width=16, imported={"layout": "test"})


def slide(slide_id, patient_id, *, seed=0, tiles=50):
    vectors = np.random.default_rng([seed, *slide_id.encode()]).normal(size=(tiles, 16))
    coords = np.column_stack([100 * np.arange(tiles), np.zeros(tiles, int)])
    return SlideRecord(slide_id=slide_id, patient_id=patient_id, tile_level0=100), vectors, coords
