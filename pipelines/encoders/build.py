"""From an encoding to its network in plain fp32 torch, with every weight accounted for."""

import inspect
import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers.mlp import SwiGLUPacked
from torch import Tensor, nn

from eigenslide.core.errors import InputError, some_of
from eigenslide.pipelines.encoders.finetuned import first_kept_class, heads_of, split_states
from eigenslide.pipelines.encoders.network import TileNetwork
from eigenslide.pipelines.encoders.speedups import skip_unused_tokens
from eigenslide.pipelines.encoders.weights import weights_of
from eigenslide.store.recipe import Encoding, Folds

# What torch and the model libraries raise when arguments, weights and input don't fit together.
_MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_TRAINING_ONLY = ("mask_token", "AuxLogits")


class SideBySide(nn.Module):
    """The networks of all folds, with their outputs side by side. A probe's folds share one."""

    def __init__(self, members: Sequence[TileNetwork], folds: Folds) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.heads = nn.Buffer(torch.from_numpy(heads_of(folds))) if folds.heads else None
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        vectors = torch.stack([member(pixels) for member in self.members], dim=1)
        if self.heads is None:
            return vectors.flatten(1)
        _, n_classes, columns = map(int, self.heads.shape)
        pooled = vectors.float().unflatten(2, (-1, columns - 1)).mean(dim=2, keepdim=True)
        # A matrix product would be cast to half precision.
        logits: Tensor = (pooled * self.heads[..., :-1]).sum(dim=3) + self.heads[..., -1]
        return logits.softmax(dim=2)[..., first_kept_class(n_classes) :].flatten(1)


def build_network(encoding: Encoding) -> TileNetwork | SideBySide:
    """The network with its weights, or those of all its folds."""
    state = _read_state(weights_of(encoding), encoding.source)
    if encoding.folds is None:
        return assemble(encoding, state)
    return SideBySide([assemble(encoding, each) for each in split_states(state)], encoding.folds)


def assemble(encoding: Encoding, state: dict[str, Tensor] | None) -> TileNetwork:
    """The network with these weights, or with random ones."""
    options = json.loads(encoding.options)
    problem = f"the weights in {encoding.source!r} don't fit {encoding.architecture}"
    fix = "pass `--encoder NAME --weights FILE` with the network that they were trained for"
    try:
        if encoding.library == "transformers":
            from eigenslide.pipelines.encoders.transformers_models import build_backbone

            backbone, unmatched = build_backbone(encoding.architecture, options, state)
        else:
            side_px = encoding.crop_px or encoding.input_px
            backbone = _timm_backbone(encoding.architecture, options, side_px)
            unmatched = [] if state is None else _load_into(backbone, state)
    except _MISFITS as error:
        raise InputError(f"{problem} ({' '.join(str(error).split())[:300]}); {fix}") from None
    if unmatched:
        raise InputError(f"{problem}: only one of them has {some_of(unmatched, most=3)}; {fix}")
    return TileNetwork(
        backbone,
        mean=encoding.mean,
        std=encoding.std,
        pooling=encoding.pooling,
        stage=encoding.stage,
        crop_px=encoding.crop_px,
    )


def output_width(network: nn.Module, encoding: Encoding) -> int:
    """Run one tile, which also shows that the pooling suits the network."""
    try:
        vector = network(torch.zeros(1, encoding.input_px, encoding.input_px, 3, dtype=torch.uint8))
    except _MISFITS as error:
        raise InputError(
            f"encoder {encoding.name!r} can't run with pooling {encoding.pooling!r}: {error}; "
            "choose another pooling, such as 'model' or 'mean'"
        ) from None
    return int(vector.shape[1])


def skip_unused_tokens_within(network: nn.Module) -> None:
    """Apply `skip_unused_tokens` to a network, or to those of all its folds."""
    for part in [each for each in network.modules() if isinstance(each, TileNetwork)]:
        skip_unused_tokens(part.backbone, part.pooling)


def _timm_backbone(architecture: str, options: dict[str, Any], side_px: int) -> nn.Module:
    if options.get("mlp_layer") == "SwiGLUPacked":
        options = options | {"mlp_layer": SwiGLUPacked}
    return timm.create_model(
        architecture,
        pretrained=False,
        pretrained_cfg_overlay={"input_size": (3, side_px, side_px)},
        num_classes=0,
        **options,
    )


def _load_into(backbone: Any, state: dict[str, Tensor]) -> list[str]:
    """Load weights, and name those that only the network or only the file has.

    timm's own loading passes over both kinds once the classifier is dropped, which would let a
    wrong architecture run on random or partial weights.
    """
    # Where timm keeps the function that renames an older checkpoint's weights.
    remap = getattr(inspect.getmodule(type(backbone)), "checkpoint_filter_fn", None)
    outcome = backbone.load_state_dict(remap(state, backbone) if remap else state, strict=False)
    classifiers = backbone.pretrained_cfg.get("classifier") or ()
    if isinstance(classifiers, str):
        classifiers = (classifiers,)
    dropped = {name.partition(".")[0] for name in (*classifiers, *_TRAINING_ONLY)}
    computed = {name for name, _ in backbone.named_buffers()}
    return list(outcome.missing_keys) + [
        key
        for key in outcome.unexpected_keys
        if key.partition(".")[0] not in dropped and key not in computed
    ]


def _read_state(path: Path, source: str) -> dict[str, Tensor]:
    try:
        if source.endswith(".safetensors"):
            state = timm.models.clean_state_dict(load_file(path))
        else:
            state = timm.models.load_state_dict(str(path), weights_only=True)
    except (*_MISFITS, EOFError, OSError, SafetensorError, pickle.UnpicklingError):
        raise InputError(
            f"{source!r} is damaged, or holds more than tensors and would have to be unpickled; "
            "save the model's state_dict with safetensors"
        ) from None
    return state
