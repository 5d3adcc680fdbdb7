"""How pixels became vectors.

A recipe is a feature set's identity. It travels inside every model, and is all that is needed to
embed a new slide the same way. Back end and precision are not part of it: the fidelity check holds
them to the same vectors.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from eigenslide.core.settings import Frozen

Stain = Literal["none", "macenko", "reinhard"]


class RecipePart(Frozen):
    """A value whose dump and `repr` are hashed into stored names and keys.

    A field outside `original_fields` appears in both only when it differs from its default. Adding
    a field therefore changes the identity of nothing that is stored. Its default must mean what
    the code did before the field existed, and must never change.
    """

    original_fields: ClassVar[tuple[str, ...]]
    """The fields of the first release. Never add to these."""

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        return (pair for pair in super().__repr_args__() if pair[0] not in self._omitted())

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # Pydantic would take a return annotation for this model's JSON schema.
        return {name: value for name, value in dump(self).items() if name not in self._omitted()}

    def _omitted(self) -> set[str]:
        return {
            name
            for name, field in type(self).model_fields.items()
            if name not in self.original_fields
            and getattr(self, name) == field.get_default(call_default_factory=True)
        }


class Tiling(RecipePart):
    """From a slide to RGB tiles. A rule's name changes whenever its result does."""

    original_fields = (
        *("tile_px", "mpp", "resampling"),
        *("tissue", "annotated_regions", "icc_profile", "stain"),
    )

    tile_px: int = 224
    mpp: float = 0.5
    resampling: Literal["halve-then-resize-1"] = "halve-then-resize-1"
    tissue: Literal["stain-1", "all"] = "stain-1"
    annotated_regions: bool = False
    icc_profile: Literal["ignored"] = "ignored"
    stain: Stain = "none"

    @property
    def tile_um(self) -> float:
        return self.tile_px * self.mpp


class Folds(RecipePart):
    """What networks that learned from labels remember. There is one for each fold.

    A vector is their outputs side by side, in blocks. Each network trained on the patients of all
    folds but its own.
    """

    original_fields = ("count", "classes", "patients", "slides", "heads")

    count: PositiveInt
    classes: tuple[str, ...]
    patients: dict[str, int]
    """The fold of each patient, by the fingerprint of its id."""
    slides: dict[str, int]
    """The fold of each slide, by the fingerprint of its content."""
    heads: str = ""
    """Linear layers that turn features into tile probabilities, if those are what is stored."""

    def identity(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:20]


class Encoding(RecipePart):
    """From an RGB tile to a vector."""

    original_fields = (
        *("name", "source", "library", "architecture", "options", "stage"),
        *("weights_sha256", "input_px", "crop_px", "mean", "std", "pooling", "folds"),
    )

    name: str
    """What the user called the encoder. Neither this nor `source` says which encoder it is."""
    source: str = ""
    """Where the weights were found: a path, an s3:// URI or `hf-hub:OWNER/REPO@COMMIT/FILE`."""
    library: Literal["timm", "transformers", "pixels"] = "timm"
    architecture: str
    options: str = "{}"
    """The architecture's arguments, as JSON with sorted keys."""
    stage: int | None = None
    """The stage after which the network is cut, if it is."""
    weights_sha256: str
    input_px: int
    """Side of the uint8 tiles that the encoder takes, before any crop of its own."""
    crop_px: int | None = None
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    pooling: str
    folds: Folds | None = None

    def identity(self) -> dict[str, Any]:
        """The fields that decide the vectors."""
        training = {"training": self.folds.identity()} if self.folds else {}
        return self.model_dump(exclude={"name", "source", "folds"}) | training


class Recipe(RecipePart):
    """Vectors of different recipes never mix."""

    original_fields = ("width", "tiling", "encoding", "imported", "holds", "probe")

    width: int
    tiling: Tiling | None = None
    encoding: Encoding | None = None
    imported: dict[str, str] | None = None
    """What is known of vectors made elsewhere. They can't be made again from a slide."""
    holds: Literal["features", "probabilities", "pixels"] = "features"
    probe: Folds | None = None
    """The probe that made these probabilities from imported vectors."""

    @model_validator(mode="before")
    @classmethod
    def _heads_give_probabilities(cls, values: Any) -> Any:
        encoding = values.get("encoding") if isinstance(values, dict) else None
        if isinstance(encoding, Encoding) and encoding.folds and encoding.folds.heads:
            return values | {"holds": "probabilities"}
        return values

    @property
    def folds(self) -> Folds | None:
        """None unless the vectors were learned from labelled patients."""
        return self.encoding.folds if self.encoding else self.probe

    @property
    def fold_width(self) -> int:
        """How many of a vector's values one fold's model sees."""
        return self.width // self.folds.count if self.folds else self.width

    def block(self, fold: int) -> slice:
        """Those values' places in the vector."""
        start = fold * self.fold_width if self.folds else 0
        return slice(start, start + self.fold_width)

    def differences(self, other: Recipe) -> list[str]:
        """One phrase for each way in which `other` differs: `tile_px is 224, not 256`."""
        if (self.imported is None) != (other.imported is None):
            origins = [
                "an encoder" if each.imported is None else "an import" for each in (self, other)
            ]
            return ["origin is {}, not {}".format(*origins)]
        ours, theirs = self._identity(), other._identity()
        return [
            f"{key} is {ours.get(key)}, not {theirs.get(key)}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]

    def fingerprint(self) -> str:
        """Short text that is the same for two recipes exactly when nothing differs."""
        return hashlib.sha256(repr(sorted(self._identity().items())).encode()).hexdigest()[:16]

    def _identity(self) -> dict[str, Any]:
        return {
            **(self.tiling.model_dump() if self.tiling else {}),
            **(self.encoding.identity() if self.encoding else {}),
            **{f"imported {key}": value for key, value in (self.imported or {}).items()},
            **({"probe": self.probe.identity()} if self.probe else {}),
            **self.model_dump(exclude={"tiling", "encoding", "imported", "probe"}),
        }
