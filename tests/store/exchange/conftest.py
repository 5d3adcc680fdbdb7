import pytest

import eigenslide


@pytest.fixture
def bring(tmp_path):
    """Import a source, and give the report and the feature set."""

    def call(source, features="set", **settings):
        store = tmp_path / "store"
        report = eigenslide.import_features(source, features=features, store=store, **settings)
        return report, eigenslide.FeatureStore(store).open(features)

    return call
