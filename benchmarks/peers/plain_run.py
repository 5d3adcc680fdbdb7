"""Slides to stored vectors with OpenSlide, PIL and torch in fp32 on all cores."""

import argparse
from pathlib import Path
from typing import Any

from harness import MPP, TILE_PX, TIMM, Embed, pooled, run

MIN_SATURATION = 20
MIN_TISSUE_SHARE = 0.5
THUMBNAIL_PX_PER_TILE = 8


def start(options: argparse.Namespace) -> Embed:
    import numpy as np
    import openslide
    import timm
    import torch
    from PIL import Image
    from torchvision import transforms

    name, arguments = TIMM[options.encoder]
    model = timm.create_model(name, pretrained=True, **arguments).eval()
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])

    class Tiles(torch.utils.data.Dataset[Any]):
        def __init__(self, path: Path) -> None:
            self.slide = slide = openslide.OpenSlide(path)
            side = round(TILE_PX * MPP / float(slide.properties[openslide.PROPERTY_NAME_MPP_X]))
            self.level = slide.get_best_level_for_downsample(side / TILE_PX * 1.01)
            self.read_px = round(side / slide.level_downsamples[self.level])
            size = [round(px / side * THUMBNAIL_PX_PER_TILE) for px in slide.dimensions]
            thumbnail = slide.get_thumbnail((size[0], size[1]))
            saturation = thumbnail.convert("HSV").getchannel("S")
            tissue = saturation.point(lambda value: 255 * (value > MIN_SATURATION))
            share = np.asarray(tissue.reduce(THUMBNAIL_PX_PER_TILE)) / 255
            self.corners = np.argwhere(share >= MIN_TISSUE_SHARE)[:, ::-1] * side

        def __len__(self) -> int:
            return len(self.corners)

        def __getitem__(self, index: int) -> Any:
            x, y = self.corners[index].tolist()
            region = self.slide.read_region((x, y), self.level, (self.read_px,) * 2)
            tile = region.convert("RGB").resize((TILE_PX,) * 2, Image.Resampling.BILINEAR)
            return normalise(transforms.functional.to_tensor(tile))

    def embed_slide(path: Path) -> int:
        tiles = Tiles(path)
        batches = torch.utils.data.DataLoader(
            tiles,
            options.batch_size,
            num_workers=options.workers,
            multiprocessing_context="fork" if options.workers else None,
        )
        with torch.inference_mode():
            vectors = torch.cat([pooled(model(batch)) for batch in batches])
        np.savez(options.out / f"{path.stem}.npz", vectors=vectors.numpy(), corners=tiles.corners)
        return len(vectors)

    return lambda slides: sum(map(embed_slide, slides))


if __name__ == "__main__":
    run(argparse.ArgumentParser(description=__doc__), start)
