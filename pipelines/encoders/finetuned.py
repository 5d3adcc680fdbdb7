"""A fine-tuned encoder: each fold's weights and head, who they learned from, and where they lie.

The weights file itself says who they learned from, so no way of naming the weights leaves that
behind. It lies in the store, which every node sees.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from eigenslide.core.errors import InputError
from eigenslide.pipelines.encoders.weights import file_info
from eigenslide.store.layout import SIDE_FOLDER
from eigenslide.store.recipe import Encoding, Folds, Recipe

WEIGHTS_FILE = "model.safetensors"
PROBABILITIES = "probabilities"
"""As `--pooling`, asks for the tile classifiers' output in place of their features."""

_METADATA_KEY = "eigenslide.encoding"


def join_states[T](frozen: Mapping[str, T], trained: Sequence[Mapping[str, T]]) -> dict[str, T]:
    """One state for all folds, in which the frozen weights appear once."""
    own = {f"{f}/{name}": value for f, state in enumerate(trained) for name, value in state.items()}
    return {name: value for name, value in frozen.items() if name not in trained[0]} | own


def split_states[T](state: Mapping[str, T]) -> list[dict[str, T]]:
    """The whole state of each network that a file holds."""
    parts: dict[str, dict[str, T]] = {}
    for key, value in state.items():
        fold, _, name = key.rpartition("/")
        parts.setdefault(fold, {})[name] = value
    frozen = parts.pop("", {})
    return [frozen | parts[fold] for fold in sorted(parts, key=int)] or [frozen]


def metadata_of(encoding: Encoding) -> dict[str, str]:
    return {_METADATA_KEY: encoding.model_dump_json()}


def stored_encoding(weights: Path, *, pooling: str | None) -> Encoding | None:
    """How to run these weights, if `finetune` wrote them."""
    try:
        with safe_open(weights, "numpy") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
        encoding = Encoding.model_validate_json(text) if text else None
    except SafetensorError:
        return None
    except ValueError:
        raise InputError(
            "the description in these fine-tuned weights is damaged, or is from a newer "
            "eigenslide; copy them again, or upgrade"
        ) from None
    if encoding is None or encoding.folds is None or pooling == PROBABILITIES:
        return encoding
    headless = encoding.folds.model_copy(update={"heads": ""})
    return encoding.model_copy(update={"folds": headless, "pooling": pooling or encoding.pooling})


def pack_heads(heads: NDArray[np.floating]) -> str:
    """(folds, classes, channels + 1), with the intercepts last, as text for `Folds.heads`."""
    return base64.b64encode(heads.astype("<f4").tobytes()).decode()


def heads_of(folds: Folds) -> NDArray[np.float32]:
    values = np.frombuffer(base64.b64decode(folds.heads), "<f4")
    return values.reshape(folds.count, len(folds.classes), -1).copy()


def first_kept_class(n_classes: int) -> int:
    """Of two classes, only the positive one's probability is stored."""
    return int(n_classes == 2)


def tile_probabilities(
    vectors: NDArray[np.floating], heads: NDArray[np.float32], *, blocks: int
) -> NDArray[np.float32]:
    """The folds' probabilities side by side, from one block of each vector for all or for each.

    A block that is longer than the head is a feature map, and is averaged over its positions.
    """
    n_classes, channels = heads.shape[1], heads.shape[2] - 1
    pooled = vectors.reshape(len(vectors), blocks, -1, channels).mean(axis=2, dtype=np.float32)
    logits = heads[..., :-1] @ pooled.transpose(1, 2, 0) + heads[..., -1:]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True)).transpose(2, 0, 1)
    kept = (odds / odds.sum(axis=2, keepdims=True))[..., first_kept_class(n_classes) :]
    return np.asarray(kept.reshape(len(vectors), -1), np.float32)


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
    uri = f"{encoder_folder(store_uri, key)}/{WEIGHTS_FILE}" if key else None
    return uri if uri and file_info(uri).is_file else None
