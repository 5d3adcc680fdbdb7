"""How a model reads slides."""

from eigenslide.pipelines.encoders import EncoderSpec, encoder_for
from eigenslide.pipelines.finetuned_places import kept_in
from eigenslide.store.errors import InputError
from eigenslide.store.recipe import Encoding, Tiling
from eigenslide.training.model import TrainedModel


def slide_recipe(model: TrainedModel) -> tuple[Tiling, Encoding]:
    if model.recipe.tiling is None or model.recipe.encoding is None:
        raise InputError(
            f"model {model.name!r} learned from imported features, so it has no encoder to read "
            "slides with; import the new patients' features and score those"
        )
    return model.recipe.tiling, model.recipe.encoding


def weights_for(model: TrainedModel, store_uri: str, given: str | None) -> str | None:
    """Where the encoder's weights are now, if not where the recipe says."""
    return given or model.encoder_weights or kept_in(store_uri, model.recipe)


def encoder_of(model: TrainedModel, store_uri: str, *, weights: str | None) -> EncoderSpec:
    return encoder_for(slide_recipe(model)[1], weights=weights_for(model, store_uri, weights))
