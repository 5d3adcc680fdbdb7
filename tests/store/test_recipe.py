import pytest
from pydantic import create_model

from eigenslide.core.identifiers import short_hash
from eigenslide.store.recipe import Encoding, Folds, Recipe, Tiling

PARTS = {cls.__name__: cls for cls in (Tiling, Folds, Encoding, Recipe)}


def recipe_with_a_later_field(extended=None, **value):
    """A recipe as a release would build it that has added the field `later` to one class."""

    def make(name, /, **fields):
        if name != extended:
            return PARTS[name](**fields)
        return create_model(name, __base__=PARTS[name], later=(int, 0))(**fields, **value)

    encoding = make(
        "Encoding",
        name="net",
        architecture="resnet18",
        weights_sha256="0",
        input_px=224,
        mean=(0.5, 0.5, 0.5),
        std=(0.25, 0.2, 1e-5),
        pooling="mean",
        folds=make("Folds", count=2, classes=("a", "b"), patients={"p": 0}, slides={"s": 1}),
    )
    return make("Recipe", width=8, tiling=make("Tiling"), encoding=encoding)


def keys_of(recipe):
    parts = recipe.tiling, recipe.folds, recipe.encoding, recipe
    return {
        "fingerprint": recipe.fingerprint(),
        "encoding": short_hash(recipe.encoding.identity())[:8],
        "repr": [short_hash(part)[:8] for part in parts],
        "json": [short_hash(part.model_dump_json())[:8] for part in parts],
    }


RELEASED_KEYS = {
    "fingerprint": "9f0d0ac315ad8a99",
    "encoding": "06f32124",
    "repr": ["e66e4a37", "6e656e2e", "ac716a08", "1874fe6b"],
    "json": ["12f659f5", "00d32db2", "577f5292", "db98ea33"],
}


@pytest.mark.parametrize("extended", [None, *PARTS])
def test_a_later_field_at_its_default_changes_no_stored_key(extended):
    recipe = recipe_with_a_later_field(extended)
    assert keys_of(recipe) == RELEASED_KEYS
    assert recipe.differences(recipe_with_a_later_field()) == []


@pytest.mark.parametrize("extended", PARTS)
def test_a_later_field_that_is_set_makes_another_recipe(extended):
    recipe = recipe_with_a_later_field(extended, later=1)
    keys, place = keys_of(recipe), list(PARTS).index(extended)
    assert keys["fingerprint"] != RELEASED_KEYS["fingerprint"]
    for kind in ("repr", "json"):
        assert keys[kind][place] != RELEASED_KEYS[kind][place]
    assert len(recipe.differences(recipe_with_a_later_field())) == 1
