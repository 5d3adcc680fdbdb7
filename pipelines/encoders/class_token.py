"""An exact saving for vision transformers that pool their class token alone."""

from typing import Any

from timm.layers.attention import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from eigenslide.pipelines.encoders.network import TileNetwork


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


def skip_unused_tokens_within(network: nn.Module) -> None:
    for part in [each for each in network.modules() if isinstance(each, TileNetwork)]:
        skip_unused_tokens(part.backbone, part.pooling)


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
