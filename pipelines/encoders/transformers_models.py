"""Vision checkpoints of the transformers library. No code from a checkpoint is ever run."""

from typing import Any

from torch import Tensor, nn

from eigenslide.core.errors import InputError
from eigenslide.pipelines.encoders.records import Blueprint

try:
    import transformers
except ImportError:
    raise InputError(
        "this encoder is a transformers checkpoint; run `pip install 'eigenslide[transformers]'`"
    ) from None

_PREFIX_TOKENS = ("cls_token", "class_embedding", "distillation_token")


class TransformersBackbone(nn.Module):
    """A transformers model under the method names that timm gives its own."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        learned = sum(name.endswith(_PREFIX_TOKENS) for name, _ in model.named_parameters())
        self.num_prefix_tokens = learned + getattr(model.config, "num_register_tokens", 0)

    def forward_features(self, images: Tensor) -> Any:
        return self.model(pixel_values=images).last_hidden_state

    def forward(self, images: Tensor) -> Any:
        output = self.model(pixel_values=images)
        pooled = output.pooler_output
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def options_of(config: dict[str, Any]) -> dict[str, Any]:
    """The architecture's own settings, without those on labels, versions or where code is found."""
    own = _config(config["model_type"], {}).to_dict().keys()
    common = transformers.PreTrainedConfig().to_dict().keys()
    return {key: config[key] for key in (own - common) & config.keys()}


def blueprint_of(name: str, config: dict[str, Any], processor: dict[str, Any] | None) -> Blueprint:
    """Read a checkpoint's config.json and preprocessor_config.json."""
    options = options_of(config)
    if processor is None:
        raise InputError(
            f"{name!r} has no preprocessor_config.json to say how tiles are normalised; add one"
        )
    side = processor.get("crop_size") or processor["size"]
    if isinstance(side, dict):
        side = side.get("height") or side["shortest_edge"]
    normalises = processor.get("do_normalize", True)
    return Blueprint(
        library="transformers",
        architecture=config["model_type"],
        options=options,
        input_px=side,
        mean=processor["image_mean"] if normalises else (0, 0, 0),
        std=processor["image_std"] if normalises else (1, 1, 1),
    )


def build_backbone(
    architecture: str, options: dict[str, Any], state: dict[str, Tensor] | None
) -> tuple[nn.Module, list[str]]:
    """The model, and the names of the weights that `state` lacked."""
    config = _config(architecture, options_of(options | {"model_type": architecture}))
    model_class: Any = transformers.MODEL_MAPPING[type(config)]
    # ViT's pooler is a dense layer that self-supervised checkpoints never trained.
    arguments = {"add_pooling_layer": False} if architecture == "vit" else {}
    if state is None:
        return TransformersBackbone(model_class(config, **arguments)), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, output_loading_info=True, **arguments
    )
    return TransformersBackbone(model.float()), sorted(report["missing_keys"])


def _config(architecture: str, options: dict[str, Any]) -> Any:
    if architecture not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no architecture {architecture!r}, and code that comes with a "
            "checkpoint is never run; choose another encoder"
        )
    return transformers.AutoConfig.for_model(architecture, **options)
