import pytest
from labelled_tiles import write_tiles


@pytest.fixture(scope="session")
def labelled_tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles"))
