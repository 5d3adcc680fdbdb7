"""An untrained encoder, for demonstrations and tests that download nothing."""

import json
import os
from pathlib import Path
from typing import Any

_ARCHITECTURE = "resnet10t"
_OPTIONS: dict[str, Any] = {"stem_width": 8, "channels": [16, 16, 32, 64]}


def write_random_encoder(folder: str | os.PathLike[str], *, seed: int = 0) -> Path:
    """Save a tiny CNN with seeded weights as a local encoder, and return its folder.

    It takes 224 px and gives 64 values. Random filters respond to colour and texture, which is
    enough for a planted signal and of no use for real studies.
    """
    import timm
    import torch
    from safetensors.torch import save_file

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = timm.create_model(_ARCHITECTURE, num_classes=0, **_OPTIONS)
        # timm's start silences every residual branch, which would leave few filters for texture.
        for name, weight in model.named_parameters():
            if weight.ndim == 4:
                torch.nn.init.kaiming_normal_(weight, nonlinearity="relu")
            elif name.endswith("weight"):
                torch.nn.init.ones_(weight)
    path = Path(folder).resolve()
    path.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), path / "model.safetensors")
    config = {
        "architecture": _ARCHITECTURE,
        "model_args": _OPTIONS,
        "pretrained_cfg": {"input_size": [3, 224, 224]},
    }
    (path / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return path
