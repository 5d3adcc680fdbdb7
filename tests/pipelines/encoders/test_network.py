import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from eigenslide.core.errors import InputError
from eigenslide.pipelines.encoders import load_encoder, resolve_encoder
from eigenslide.pipelines.encoders.build import build_network
from eigenslide.pipelines.encoders.fidelity import probe_tiles

TILES = probe_tiles(32, count=3)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
TINY_RESNET = {"stem_width": 8, "channels": [8, 8, 16, 16]}


def vectors(folder, pixels=TILES, *, pooling=None, **changes):
    spec = resolve_encoder(str(folder), pooling=pooling)
    return build_network(spec.encoding.model_copy(update=changes))(torch.from_numpy(pixels))


def test_token_poolings_leave_registers_out(save_timm, normalised):
    model, folder = save_timm(reg_tokens=4)
    tokens = model.forward_features(normalised(TILES))
    expected = {
        "model": model(normalised(TILES)),
        "class": tokens[:, 0],
        "mean": tokens[:, 5:].mean(1),
        "class+mean": torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1),
        "none": tokens[:, 5:].flatten(1),
    }
    for pooling, wanted in expected.items():
        assert_close(vectors(folder, pooling=pooling), wanted, **CLOSE)
        assert resolve_encoder(str(folder), pooling=pooling).width == wanted.shape[1]


def test_feature_maps_pool_flatten_and_stop_early(save_timm, normalised):
    model, folder = save_timm("resnet10t", side_px=64, **TINY_RESNET)
    tiles = probe_tiles(64, count=2)
    last, maps = model.forward_intermediates(normalised(tiles))
    unpooled = vectors(folder, tiles, pooling="none").view(2, 2, 2, 16)
    assert_close(unpooled, last.permute(0, 2, 3, 1), **CLOSE)
    assert_close(vectors(folder, tiles, pooling="mean", stage=3), maps[3].mean((2, 3)), **CLOSE)
    with pytest.raises(InputError, match="no class token"):
        resolve_encoder(str(folder), pooling="class")


def test_channels_last_maps_pool_over_space(save_timm, normalised):
    options = {"img_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}
    model, folder = save_timm("swin_tiny_patch4_window7_224", window_size=4, **options)
    assert_close(vectors(folder, pooling="mean"), model(normalised(TILES)), **CLOSE)


def test_a_crop_takes_the_centre(save_timm):
    _, folder = save_timm()
    framed = np.pad(TILES, [(0, 0), (4, 4), (4, 4), (0, 0)])
    assert_close(vectors(folder, framed, input_px=40, crop_px=32), vectors(folder))


@pytest.mark.parametrize("architecture", [pytest.param("vit", marks=pytest.mark.slow), "dinov2"])
def test_a_transformers_checkpoint_gives_its_class_token(tmp_path, normalised, architecture):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(architecture, image_size=32, patch_size=8, **sizes)
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="how tiles are normalised"):
        resolve_encoder(str(tmp_path))

    processor = {"size": 32, "image_mean": [0.7, 0.5, 0.6], "image_std": [0.2, 0.3, 0.1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    saved = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"attn_implementation": "some/code"}))
    spec = resolve_encoder(str(tmp_path))
    assert "some/code" not in spec.encoding.options
    encoder = load_encoder(spec, device="cpu", precision="fp32", threads=1)
    tokens = model(normalised(TILES)).last_hidden_state
    assert_close(torch.from_numpy(encoder.encode(TILES)), tokens[:, 0], **CLOSE)
    assert_close(vectors(tmp_path, pooling="mean"), tokens[:, 1:].mean(1), **CLOSE)

    (tmp_path / "config.json").write_text(json.dumps(saved | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match="don't fit"):
        resolve_encoder(str(tmp_path))
