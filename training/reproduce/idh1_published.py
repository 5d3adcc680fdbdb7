"""Tables 3 to 5 of Cui et al. (2020), with percentages as shares."""

from typing import NamedTuple

from eigenslide.training.reproduce.results import Cell


class Variant(NamedTuple):
    patch_px: int
    architecture: str
    pooling: str

    def cells(self) -> dict[str, Cell]:
        return {name: str(value) for name, value in self._asdict().items()}


class Figures(NamedTuple):
    accuracy: float
    precision: float
    recall: float
    auroc: float


BY_PATCH_SIZE = {
    Variant(32, "A", "mean"): Figures(0.7235, 0.7296, 0.8666, 0.77),
    Variant(64, "B", "mean"): Figures(0.7574, 0.7763, 0.8446, 0.80),
    Variant(128, "C", "mean"): Figures(0.7743, 0.7887, 0.8592, 0.83),
    Variant(256, "C", "mean"): Figures(0.7859, 0.8194, 0.8314, 0.84),
    Variant(512, "C", "mean"): Figures(0.7752, 0.8171, 0.8123, 0.84),
    Variant(1024, "C", "mean"): Figures(0.7422, 0.7659, 0.8299, 0.81),
    Variant(32, "A", "max"): Figures(0.7270, 0.7398, 0.8504, 0.77),
    Variant(64, "B", "max"): Figures(0.7574, 0.7785, 0.8402, 0.81),
    Variant(128, "C", "max"): Figures(0.7725, 0.7945, 0.8446, 0.83),
    Variant(256, "C", "max"): Figures(0.7895, 0.8223, 0.8343, 0.84),
    Variant(512, "C", "max"): Figures(0.7779, 0.8028, 0.8416, 0.84),
    Variant(1024, "C", "max"): Figures(0.7458, 0.7873, 0.7977, 0.80),
}

# Table 5 names no pooling. Its row for C is Table 3's, so it is the mean.
OTHER_ARCHITECTURES = {
    Variant(256, "A", "mean"): Figures(0.7431, 0.7481, 0.8710, 0.81),
    Variant(256, "B", "mean"): Figures(0.7618, 0.7862, 0.8358, 0.82),
    Variant(256, "D", "mean"): Figures(0.7797, 0.8121, 0.8299, 0.84),
}

PUBLISHED = BY_PATCH_SIZE | OTHER_ARCHITECTURES
