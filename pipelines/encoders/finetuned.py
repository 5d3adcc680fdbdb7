"""The file of a fine-tuned encoder: the weights of every fold, and who they were trained on.

That memory lies in the weights file itself, so no way of naming the weights leaves it behind.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open

from eigenslide.store.errors import InputError
from eigenslide.store.recipe import Encoding

T = TypeVar("T")

FILE_NAME = "model.safetensors"
PROBABILITIES = "probabilities"
"""As `--pooling`, asks for the tile classifiers' output in place of their features."""

_METADATA_KEY = "eigenslide.encoding"


def joined(frozen: Mapping[str, T], trained: Sequence[Mapping[str, T]]) -> dict[str, T]:
    """One state for all folds, in which the frozen weights appear once."""
    own = {f"{f}/{name}": value for f, state in enumerate(trained) for name, value in state.items()}
    return {name: value for name, value in frozen.items() if name not in trained[0]} | own


def parted(state: Mapping[str, T]) -> list[dict[str, T]]:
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
