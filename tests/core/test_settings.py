from typing import Annotated, Literal

import pytest
from pydantic import Field

from eigenslide.core.errors import InputError
from eigenslide.core.settings import fields_of, settings, validated


@settings
class Example:
    architecture: Literal["A", "B"] = "A"
    """Which network."""
    name: Annotated[str, Field(pattern=r"^[A-Z]\S*$")] = "N"


@pytest.mark.parametrize(
    ("given", "advice"), [({"architecture": "a"}, "'A' or 'B'"), ({"name": "n"}, r"^[A-Z]\S*$")]
)
def test_advice_keeps_its_letter_case(given, advice):
    with pytest.raises(InputError) as refusal:
        validated(Example, **given)
    assert advice in str(refusal.value)


def test_help_outlasts_the_first_use():
    validated(Example)
    assert fields_of(Example)["architecture"].description == "Which network."
