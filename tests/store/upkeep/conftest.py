import pytest
from stored_slides import RECIPE, slide

from eigenslide.store import FeatureStore


@pytest.fixture
def features(tmp_path):
    features = FeatureStore(tmp_path / "store").create("set", RECIPE)
    features.add([slide("a", "ann"), slide("secret-1", "private-patient"), slide("c", "cy")])
    features.refresh_indices()
    return features
