import tracemalloc

import pytest
from tuning_cohorts import RECIPE

from eigenslide.core.errors import InputError
from eigenslide.serving.http.vectors import JSON, read_vectors
from eigenslide.serving.settings import AppSettings


@pytest.mark.parametrize(
    ("start", "filling", "end"),
    [
        (b'{"vectors":[', b"1,", b"1]}"),
        (b'{"vectors":[', b"[],", b"[]]}"),
        (b'{"vectors":[[', b"1,", b"1]]}"),
        (b'{"vectors":[[', b"1,", b""),
        (b'{"vectors":[],"coords":[', b"[1,1],", b"[1,1]]}"),
        (b'{"vectors":[],"recipe":"', b"x", b'"}'),
        (b"", b"[", b""),
    ],
)
def test_a_large_malformed_body_is_refused_in_less_memory_than_it_takes(start, filling, end):
    body = bytearray(start + filling * (10**7 // len(filling)) + end)
    settings = AppSettings("model", most_tiles=1000, allow_missing_recipe=True)
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            read_vectors(body, JSON, {}, RECIPE, settings)
        assert tracemalloc.get_traced_memory()[1] < len(body) / 10
    finally:
        tracemalloc.stop()
