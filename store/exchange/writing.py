"""One slide as the content of another tool's file."""

import io

import h5py
import numpy as np
from numpy.typing import NDArray

from eigenslide.store.exchange import hdf5, places
from eigenslide.store.exchange.ingest import Slide
from eigenslide.store.exchange.layouts import Layout
from eigenslide.store.recipe import Recipe


def hdf5_bytes(slide: Slide, stem: str, recipe: Recipe, layout: Layout) -> bytes:
    record, scale = slide.record, 1.0
    coords: NDArray[np.number] = slide.coords.astype(np.int64)
    if layout.name == "stamp":
        scale = record.quality.get(places.UNIT) or record.mpp or 1.0
        single = (coords * scale).astype(np.float32)
        is_exact = np.array_equal(np.rint(single.astype(np.float64) / scale), coords)
        coords = single if is_exact or places.UNIT in record.quality else coords * scale
    note = hdf5.Note(
        stem=stem,
        recipe=recipe,
        slide=record.model_copy(update={"source": "", "stamp": "", "patient_corrected": False}),
        vectors_sha256=hdf5.vectors_sha256(slide.vectors),
        coords_scale=scale,
    )
    vectors = slide.vectors.astype(np.promote_types(slide.vectors.dtype, layout.dtype), copy=False)
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file[layout.array], file["coords"] = vectors, coords
        layout.annotate(file, record, recipe)
        file.attrs[hdf5.NOTE] = note.model_dump_json()
    return buffer.getvalue()


def tensor_bytes(slide: Slide) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(torch.from_numpy(slide.vectors.astype(np.float32)), buffer)
    return buffer.getvalue()
