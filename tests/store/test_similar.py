import numpy as np
import pytest
from stored_slides import RECIPE, slide

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore, SlideRecord, similar


@pytest.mark.parametrize("indexed", [False, True])
def test_search_finds_the_nearest_tiles_within_its_filters(tmp_path, monkeypatch, indexed):
    features = FeatureStore(tmp_path / "store").create("set", RECIPE)
    features.add([slide("a", "ann"), slide("c", "cy")])
    features.add([slide(f"s{number}", f"p{number}", tiles=100) for number in range(10)])
    if indexed:
        monkeypatch.setattr(similar, "MIN_INDEXED_VALUES", 0)

    def search(**filters):
        query = {"features": "set", "slide": "a", "x": 350, "y": 99, "workspace": tmp_path}
        return eigenslide.store_search(**query | filters).matches

    vectors = np.stack(features.table().to_table()["vector"].to_numpy()).astype(float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    matches = search()
    assert (matches[0].slide_id, matches[0].x) == ("a", 300)
    exact = np.sort(vectors @ vectors[3])[::-1][:10]
    assert [match.similarity for match in matches] == pytest.approx(exact, abs=2e-3)
    assert ("vector" in {index.name for index in features.table().describe_indices()}) == indexed
    assert [match.patient_id for match in search(only_patient="cy")] == ["cy"] * 10
    assert "ann" not in {match.patient_id for match in search(not_patient="ann", top=200)}
    features.add([(SlideRecord(slide_id="new", patient_id="n"), vectors[3:4], np.zeros((1, 2)))])
    features.refresh_indices()
    assert {match.slide_id for match in search(top=2)} == {"a", "new"}
    with pytest.raises(InputError, match="no stored tile"):
        search(y=100)
