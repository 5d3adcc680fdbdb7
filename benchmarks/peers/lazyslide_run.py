"""Slides to stored vectors with LazySlide. Run it with the Python of LazySlide's environment.

The steps are those of LazySlide's own example. Its transform is given no crop, so that it sees
the same field as the other tools, and the model is loaded once for all slides.
"""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

from harness import MPP, TILE_PX, TIMM, Embed, pooled, run


def start(options: argparse.Namespace) -> Embed:
    import torch
    from lazyslide.preprocess import find_tissues, tile_tissues
    from lazyslide.tools import feature_extraction
    from lazyslide_models import TimmModel
    from wsidata import open_wsi

    class Model(TimmModel):  # type: ignore[misc]
        transform_kws = {"crop_pct": 1.0}

        def encode_image(self, image: Any) -> Any:
            return pooled(super().encode_image(image))

    name, arguments = TIMM[options.encoder]
    model = Model(name, compile=options.compile, **arguments)
    # LazySlide would import these, and compile for full and short batches, during the work.
    import_module(options.reader)
    model.get_transform()
    if options.compile:
        with torch.inference_mode():
            for count in (options.batch_size, 1, 2):
                model.encode_image(torch.zeros(count, 3, TILE_PX, TILE_PX))

    def embed_slide(path: Path) -> int:
        slide = open_wsi(path, store=str(options.out / f"{path.stem}.zarr"), reader=options.reader)
        find_tissues(slide)
        tile_tissues(slide, TILE_PX, mpp=MPP)
        vectors = feature_extraction(
            slide,
            model,
            model_name="encoder",
            device="cpu",
            amp=False,
            batch_size=options.batch_size,
            num_workers=options.workers,
            pbar=False,
            return_features=True,
        )
        slide.write()
        return len(vectors)

    return lambda slides: sum(map(embed_slide, slides))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reader", default="openslide", help="or fastslide, if it is installed")
    parser.add_argument("--compile", action="store_true", help="compile during start-up")
    run(parser, start)
