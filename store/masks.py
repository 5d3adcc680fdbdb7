"""Where the picture of a slide's tissue mask lies."""

from urllib.parse import quote

from eigenslide.store.layout import short_hash

LONGEST_NAME = 200


def mask_uri(side_uri: str, slide_id: str) -> str:
    return f"{side_uri}/masks/{file_name_of(slide_id)}.jpg"


def file_name_of(slide_id: str) -> str:
    name = quote(slide_id, safe="")
    return name if len(name) <= LONGEST_NAME else short_hash(slide_id)
