"""Two rewrites that give the same vectors with less arithmetic. It imports only torch and timm."""

import math
from typing import Any

import torch
from timm.layers.attention import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

# Lavin and Gray's B transposed, G and A transposed.
_WINOGRAD_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_WINOGRAD_FILTER = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_WINOGRAD_OUTPUT = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]

# With fewer channels the transforms cost more than is saved. On a smaller map the filters, now
# four times the size, take longer to read than to apply.
_MIN_CHANNELS = 64
_MIN_SIDE_PX = 14


class ClassTokenBlock(nn.Module):
    """A last block that updates only the class token: the others give it just keys and values."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Any:
        block, attention = self.block, self.block.attn
        qkv = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        attended = functional.scaled_dot_product_attention(
            attention.q_norm(queries[:, :, :1]), attention.k_norm(keys), values
        )
        attended = attention.proj(attention.norm(attended.transpose(1, 2).flatten(2)))
        token = tokens[:, :1] + block.ls1(attended)
        return token + block.ls2(block.mlp(block.norm2(token)))


def skip_unused_tokens(backbone: Any, pooling: str) -> None:
    """Swap in a `ClassTokenBlock` where that changes no vector."""
    if type(backbone) is not VisionTransformer:
        return
    last = backbone.blocks[-1]
    own_pooling_is_class = backbone.global_pool == "token" and backbone.attn_pool is None
    if (
        (pooling == "class" or (pooling == "model" and own_pooling_is_class))
        and type(last) is Block
        and type(last.attn) is Attention
        and getattr(last.attn, "gate", None) is None
    ):
        backbone.blocks[-1] = ClassTokenBlock(last).eval()


class WinogradConv(nn.Module):
    """Stands in for a 3 × 3 convolution of stride 1 and padding 1, on input of one shape.

    This is F(4 × 4, 3 × 3) of Lavin and Gray, "Fast algorithms for convolutional neural networks"
    (2016), written as gathers and matrix products because OpenVINO has no kernel for it. It is
    exact up to rounding, which is negligible in fp32 and too large in bf16.
    """

    def __init__(self, conv: nn.Conv2d, shape: torch.Size) -> None:
        super().__init__()
        count, channels, height, width = shape
        down, across = math.ceil(height / 4), math.ceil(width / 4)
        self.sizes = (count, height, width, channels, conv.out_channels)

        # Which pixel each cell of each 6 × 6 window takes. The one after the last is padding.
        pixels = torch.arange(count * height * width).view(count, height, width)
        margins = (1, 4 * across + 1 - width, 1, 4 * down + 1 - height)
        windows = functional.pad(pixels, margins, value=pixels.numel()).unfold(1, 6, 4)
        self.to_windows = nn.Buffer(windows.unfold(2, 6, 4).permute(3, 4, 0, 1, 2).flatten())
        # Which cell of which 4 × 4 result each output pixel takes.
        cells = torch.arange(16 * count * down * across).view(4, 4, count, down, across)
        cells = cells.permute(2, 3, 0, 4, 1).reshape(count, 4 * down, 4 * across)
        self.to_pixels = nn.Buffer(cells[:, :height, :width].flatten())

        g = torch.tensor(_WINOGRAD_FILTER)
        filters = torch.einsum("ia,ocab,jb->ijco", g, conv.weight.detach(), g)
        self.filters = nn.Buffer(filters.flatten(0, 1).contiguous())
        self.bias = conv.bias
        self.padding = nn.Buffer(torch.zeros(1, channels))
        self.before = nn.Buffer(torch.tensor(_WINOGRAD_INPUT).float())
        self.after = nn.Buffer(torch.tensor(_WINOGRAD_OUTPUT).float())

    def forward(self, maps: Tensor) -> Tensor:
        count, height, width, channels, out_channels = self.sizes
        pixels = torch.cat([maps.permute(0, 2, 3, 1).reshape(-1, channels), self.padding])
        windows = _transform(self.before, pixels.index_select(0, self.to_windows))
        cells = _transform(self.after, windows.reshape(36, -1, channels) @ self.filters)
        pixels = cells.reshape(-1, out_channels).index_select(0, self.to_pixels)
        if self.bias is not None:
            pixels = pixels + self.bias
        return pixels.reshape(count, height, width, out_channels).permute(0, 3, 1, 2)


def use_winograd(network: nn.Module, example: Tensor) -> None:
    """Replace each convolution for which it pays. The network then takes only this shape."""
    shapes: dict[Any, set[torch.Size]] = {
        conv: set() for conv in network.modules() if _suits_winograd(conv)
    }
    if not shapes:
        return
    hooks = [
        conv.register_forward_pre_hook(lambda conv, inputs: shapes[conv].add(inputs[0].shape))
        for conv in shapes
    ]
    network(example)
    for hook in hooks:
        hook.remove()
    for name, conv in list(network.named_modules()):
        if len(shapes.get(conv, ())) == 1:
            (shape,) = shapes[conv]
            if min(shape[2:]) >= _MIN_SIDE_PX:
                network.set_submodule(name, WinogradConv(conv, shape))


def _suits_winograd(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.kernel_size == (3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and conv.padding_mode == "zeros"
        and conv.groups == 1
        and min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
    )


def _transform(matrix: Tensor, windows: Tensor) -> Tensor:
    """M W Mᵀ for every window W, whose 6 × 6 cells are the slowest axes of `windows`."""
    return matrix @ (matrix @ windows.reshape(6, -1)).reshape(matrix.shape[0], 6, -1)
