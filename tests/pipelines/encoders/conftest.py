import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from eigenslide.pipelines.encoders import write_random_encoder

TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "init_values": 0.5}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Networks this small lose more to torch's thread pool than they gain."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def cnn_folder(tmp_path_factory):
    return write_random_encoder(tmp_path_factory.mktemp("cnn"))


@pytest.fixture
def save_timm(tmp_path):
    """Saves a seeded timm model, classifier included, and gives it without one, and its folder."""

    def save(architecture="vit_tiny_patch16_224", *, side_px=32, **options):
        if architecture.startswith("vit"):
            options = TINY_VIT | options
        torch.manual_seed(0)
        model = timm.create_model(architecture, num_classes=2, **options).eval()
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        folder = tmp_path / architecture
        folder.mkdir(exist_ok=True)
        save_file(model.state_dict(), folder / "model.safetensors")
        stated = {
            "mean": [0.7, 0.5, 0.6],
            "std": [0.2, 0.3, 0.1],
            "input_size": [3] + [side_px] * 2,
        }
        config = {"architecture": architecture, "model_args": options, "pretrained_cfg": stated}
        (folder / "config.json").write_text(json.dumps(config))
        model.reset_classifier(0)
        return model.requires_grad_(False), folder

    return save


@pytest.fixture
def normalised():
    """Tiles as the models of `save_timm` take them."""

    def normalise(pixels):
        images = torch.from_numpy(pixels) / 255 - torch.tensor([0.7, 0.5, 0.6])
        return (images / torch.tensor([0.2, 0.3, 0.1])).permute(0, 3, 1, 2)

    return normalise
