"""The whole computation from uint8 tiles to vectors, as one module. It imports only torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class TileNetwork(nn.Module):
    """Crop, normalise, run a backbone with timm's methods, and pool.

    Takes uint8 (n, side, side, 3) and gives (n, width).
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        *,
        mean: Sequence[float],
        std: Sequence[float],
        pooling: str,
        stage: int | None = None,
        crop_px: int | None = None,
    ) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.pooling, self.stage, self.crop_px = pooling, stage, crop_px
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)))
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.crop_px:
            start = (pixels.shape[1] - self.crop_px) // 2
            pixels = pixels[:, start : start + self.crop_px, start : start + self.crop_px]
        # The permutation moves no data: it leaves the images in channels-last order.
        images = (pixels.float() * self.scale + self.shift).permute(0, 3, 1, 2)
        if self.stage is not None:
            (feature_map,) = self.backbone.forward_intermediates(
                images, indices=[self.stage], stop_early=True, intermediates_only=True
            )
            return self._pool(feature_map)
        if self.pooling != "model":
            return self._pool(self.backbone.forward_features(images))
        vectors: Tensor = self.backbone(images)
        if vectors.ndim != 2:
            raise ValueError("it has no pooling of its own")
        return vectors

    def _pool(self, features: Tensor) -> Tensor:
        """Pool tokens (n, tokens, channels), or a feature map in either channel order."""
        if not isinstance(features, Tensor):
            raise ValueError("it ends in several branches, which only its own pooling joins")
        if features.ndim == 3:
            prefix = getattr(self.backbone, "num_prefix_tokens", 0)
            has_class_token = prefix > 0 and getattr(self.backbone, "has_class_token", True)
            patches, grid = features[:, prefix:], [1]
        elif getattr(self.backbone, "output_fmt", None) == "NHWC":
            has_class_token, patches, grid = False, features, [1, 2]
        else:
            has_class_token, patches, grid = False, features, [2, 3]

        if self.pooling == "none":
            return (patches.permute(0, 2, 3, 1) if grid == [2, 3] else patches).flatten(1)
        if self.pooling in ("mean", "model"):
            return patches.mean(grid)
        if not has_class_token:
            raise ValueError("it has no class token")
        if self.pooling == "class":
            return features[:, 0]
        return torch.cat([features[:, 0], patches.mean(grid)], dim=1)
