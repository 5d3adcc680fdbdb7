"""File name endings of slides and of plain images. Compare them with a lower-cased name."""

SLIDE_SUFFIXES = (
    ".avs",
    ".bif",
    ".btf",
    ".czi",
    ".dcm",
    ".mrxs",
    ".ndpi",
    ".qptiff",
    ".scn",
    ".svs",
    ".svslide",
    ".tf2",
    ".tf8",
    ".tif",
    ".tiff",
    ".vms",
    ".vmu",
)

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
"""Pre-cut tiles and regions. A TIFF may be either an image or a slide."""

PICTURE_SUFFIXES = (*SLIDE_SUFFIXES, *IMAGE_SUFFIXES)
