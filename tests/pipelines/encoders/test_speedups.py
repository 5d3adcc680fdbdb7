import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from eigenslide.pipelines.encoders import resolve_encoder
from eigenslide.pipelines.encoders.build import build_network
from eigenslide.pipelines.encoders.fidelity import probe_tiles
from eigenslide.pipelines.encoders.speedups import (
    ClassTokenBlock,
    WinogradConv,
    skip_unused_tokens,
    use_winograd,
)

TILES = probe_tiles(32, count=3)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize(
    ("pooling", "options", "skips"),
    [
        ("model", {}, True),
        ("class", {"reg_tokens": 2, "qk_norm": True, "scale_attn_norm": True}, True),
        ("model", {"global_pool": "avg"}, False),
        ("model", {"global_pool": "map"}, False),
        ("class+mean", {}, False),
    ],
)
def test_skipping_unused_tokens_changes_no_vector(save_timm, pooling, options, skips):
    _, folder = save_timm(**options)
    network = build_network(resolve_encoder(str(folder), pooling=pooling).encoding)
    before = network(torch.from_numpy(TILES))
    skip_unused_tokens(network.backbone, pooling)
    assert isinstance(network.backbone.blocks[-1], ClassTokenBlock) == skips
    assert_close(network(torch.from_numpy(TILES)), before, **CLOSE)


@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.booleans())
def test_winograd_is_the_convolution(count, height, width, bias):
    torch.manual_seed(0)
    conv, maps = nn.Conv2d(3, 5, 3, padding=1, bias=bias), torch.randn(count, 3, height, width)
    assert_close(WinogradConv(conv, maps.shape)(maps), conv(maps), **CLOSE)


def test_winograd_replaces_only_the_convolutions_that_it_can():
    kinds = [{}, {"padding_mode": "reflect"}, {"groups": 2}, {"dilation": 2}, {"stride": 2}, {}]
    network = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1, **kind) for kind in kinds))
    maps = torch.randn(1, 64, 18, 18)
    before = network(maps)
    use_winograd(network, maps)
    assert [isinstance(layer, WinogradConv) for layer in network] == [True] + [False] * 5
    assert_close(network(maps), before, **CLOSE)
