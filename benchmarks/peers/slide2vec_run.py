"""Slides to stored vectors with slide2vec. Run it with the Python of slide2vec's environment.

slide2vec has neither encoder as a preset, so each is registered the way its own presets are.
Previews are off, and the model is loaded before the clock starts on the work.
"""

import argparse
from pathlib import Path
from typing import Any

from harness import MPP, TILE_PX, TIMM, Embed, pooled, run


def start(options: argparse.Namespace) -> Embed:
    # slide2vec would import these two during the work.
    import cucim  # noqa: F401
    import slide2vec.inference  # noqa: F401
    from hs2p import PreviewConfig, TilingConfig
    from slide2vec import ExecutionOptions, Model, Pipeline, PreprocessingConfig
    from slide2vec.encoders import TimmTileEncoder, register_encoder

    name, arguments = TIMM[options.encoder]
    width = 1024 if options.encoder == "resnet50-trunc" else 384

    @register_encoder(
        "benchmark",
        encode_dim=width,
        input_size=TILE_PX,
        supports_variable_input_size=False,
        patch_size=16,  # required of every timm encoder; both have this stride
        supported_spacing_um=MPP,
        precision="fp32",
        source=f"timm/{name}",
    )
    class Encoder(TimmTileEncoder):  # type: ignore[misc]
        encode_dim = width
        patch_size = (16, 16)

        def __init__(self, *, output_variant: str | None = None) -> None:
            super().__init__(name, output_variant=output_variant, **arguments)

        def get_transform(self) -> Any:
            return self.get_normalization_transform()

        def encode_tiles(self, batch: Any) -> Any:
            return pooled(self._model(batch))

    model = Model.from_preset("benchmark", device="cpu")
    _ = model.feature_dim  # loads the weights
    tiling = TilingConfig(
        requested_spacing_um=MPP, requested_tile_size_px=TILE_PX, tolerance=0.05, overlap=0.0
    )
    pipeline = Pipeline(
        model,
        PreprocessingConfig(tiling=tiling, preview=PreviewConfig()),
        execution=ExecutionOptions(
            output_dir=options.out,
            batch_size=options.batch_size,
            num_workers_per_gpu=options.workers,
            precision="fp32",
        ),
    )

    def embed(slides: list[Path]) -> int:
        result = pipeline.run([str(path) for path in slides])
        return sum(artifact.num_tiles for artifact in result.tile_artifacts)

    return embed


if __name__ == "__main__":
    run(argparse.ArgumentParser(description=__doc__), start)
