import pytest
import timm
import torch

from eigenslide.pipelines.encoders.network import TileNetwork
from eigenslide.training.finetuning.classifier import TileClassifier
from eigenslide.training.finetuning.job import PRESETS


def classifier(name, *, blocks, pooling="model", stage=None, side_px=224):
    backbone = timm.create_model(name, num_classes=0)
    network = TileNetwork(backbone, mean=[0.5] * 3, std=[0.5] * 3, pooling=pooling, stage=stage)
    return TileClassifier(network, input_px=side_px, blocks=blocks, n_classes=2)


def trainable(model, depth):
    named = model.network.backbone.named_parameters()
    return {".".join(name.split(".")[:depth]) for name, p in named if p.requires_grad}


def test_b7_gives_the_papers_map_and_trains_its_last_seven_blocks():
    preset = PRESETS["cimil-crc"]
    with torch.device("meta"):
        model = classifier(
            *preset.encoder, blocks=preset.blocks, pooling=preset.pooling, side_px=preset.input_px
        )
        tiles = torch.zeros(2, preset.input_px, preset.input_px, 3, dtype=torch.uint8)
        assert model.network(tiles).shape == (2, 7 * 7 * 2560)
        assert model(tiles).shape == (2, 2)
    blocks = {f"blocks.5.{i}" for i in (10, 11, 12)} | {f"blocks.6.{i}" for i in range(4)}
    assert trainable(model, 3) == blocks | {"conv_head.weight", "bn2.weight", "bn2.bias"}


@pytest.mark.parametrize("preset", PRESETS)
def test_timm_has_weights_for_every_preset(preset):
    assert timm.models.get_pretrained_cfg(*PRESETS[preset].encoder).hf_hub_id


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("resnet18", {"blocks": 3}, {"layer3.1", "layer4.0", "layer4.1"}),
        ("resnet18", {"blocks": 1, "stage": 3}, {"layer3.1"}),
        ("resnet18", {"blocks": 0}, set()),
        ("vit_tiny_patch16_224", {"blocks": 1}, {"blocks.11", "norm.weight", "norm.bias"}),
        ("dpn68", {"blocks": 1}, {"features.conv5_3", "features.conv5_bn_ac"}),
    ],
)
def test_the_last_blocks_are_counted_as_timm_groups_them(name, options, expected):
    with torch.device("meta"):
        assert trainable(classifier(name, **options), 2) == expected


def test_a_step_changes_what_is_saved_and_nothing_else():
    model = classifier("resnet10t", blocks=1, side_px=32).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    recorded = []
    model.network.backbone.layer3.register_forward_hook(lambda *a: recorded.append(a[2].grad_fn))
    optimiser = torch.optim.SGD(model.parameters(), 1)
    for _ in range(3):
        logits = model(torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8))
        torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 0, 1])).backward()
        optimiser.step()
    changed = {name for name, value in model.state_dict().items() if (value != before[name]).any()}
    assert "network.backbone.layer4.0.bn1.running_mean" in changed
    assert changed <= set(model.learned())
    assert all("layer4" in name or "head" in name for name in model.learned())
    assert set(recorded) == {None}
