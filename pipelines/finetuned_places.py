"""Where fine-tuning keeps its files: in the store, which every node sees."""

from pathlib import PurePosixPath

from eigenslide.pipelines.encoders.finetuned import FILE_NAME
from eigenslide.pipelines.encoders.weights import info
from eigenslide.store.layout import SIDE_FOLDER
from eigenslide.store.recipe import Recipe


def encoder_folder(store_uri: str, key: str) -> str:
    return f"{store_uri}/{SIDE_FOLDER}/encoders/{key}"


def checkpoint_folder(store_uri: str, key: str) -> str:
    return f"{store_uri}/{SIDE_FOLDER}/checkpoints/{key}"


def probabilities_name(features: str) -> str:
    return f"{features}-probabilities"


def key_of(recipe: Recipe) -> str | None:
    """The run that fine-tuned a recipe's encoder, if one did."""
    encoding = recipe.encoding
    return PurePosixPath(encoding.source).parent.name if encoding and encoding.folds else None


def kept_in(store_uri: str, recipe: Recipe) -> str | None:
    """This store's copy of a recipe's fine-tuned weights, which follows it when it is moved."""
    key = key_of(recipe)
    uri = f"{encoder_folder(store_uri, key)}/{FILE_NAME}" if key else None
    return uri if uri and info(uri).is_file else None
