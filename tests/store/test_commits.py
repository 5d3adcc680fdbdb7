import threading

import lance
import pytest
from stored_slides import RECIPE, slide
from werkzeug.serving import make_server

from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore


def test_slides_are_replaced_whole_after_another_programs_compaction(tmp_path):
    features = FeatureStore(tmp_path).create("set", RECIPE)
    features.add([slide("a", "ann"), slide("b", "bo"), slide("c", "cy")])
    features.refresh_indices()
    features.add([slide("d", "dee")])
    lance.dataset(features.uri).optimize.compact_files(target_rows_per_fragment=500)
    lance.dataset(features.uri).delete("slide_id = 'a'")
    lance.dataset(features.uri).optimize.compact_files(target_rows_per_fragment=40)
    features.add([slide("c", "cy", tiles=2)])
    assert {r.slide_id: r.tiles for r in features.slides()} == {"c": 2, "d": 50, "b": 50}
    assert features.table().count_rows() == 102


def test_a_server_that_ignores_conditional_writes_is_refused(s3, monkeypatch):
    from moto.server import DomainDispatcherApplication, create_backend_app

    honest = DomainDispatcherApplication(create_backend_app)

    def careless(environ, respond):
        environ.pop("HTTP_IF_NONE_MATCH", None)
        return honest(environ, respond)

    server = make_server("127.0.0.1", 0, careless, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    try:
        with pytest.raises(InputError, match="lets one commit overwrite another"):
            FeatureStore(s3).create("set", RECIPE)
        assert FeatureStore(s3).names() == []
    finally:
        server.shutdown()
