import lance
import numpy as np
from stored_slides import slide

import eigenslide
from eigenslide.store import SlideRecord
from eigenslide.store.feature_set import Staged


def test_status_gives_each_slides_state_and_reason(features, tmp_path):
    broken = SlideRecord(slide_id="d", patient_id="dee", state="failed", reason="truncated")
    features.commit([Staged([broken], [])])
    features.add([slide("e", "eve", tiles=0)])
    (status,) = eigenslide.store_status(workspace=tmp_path).sets
    assert status.counts == {"done": 3, "no tissue": 1, "failed": 1}
    assert status.slides[2] == broken
    (listed,) = eigenslide.store_list(workspace=tmp_path).sets
    assert (listed.patients, listed.slides, listed.tiles) == (3, 3, 150)


def test_verify_finds_what_another_program_broke(features, tmp_path):
    assert eigenslide.store_verify(workspace=tmp_path).failures == []
    table = lance.dataset(features.uri)
    table.insert(table.to_table(filter="slide_id = 'a' AND tile = 3"))
    table.delete("slide_id = 'c' AND tile = 7")
    (rows,) = table.to_table(filter="slide_id = 'secret-1' AND tile = 1").to_pylist()
    table.delete("slide_id = 'secret-1' AND tile = 1")
    table.insert([rows | {"vector": np.full(16, np.nan, np.float16)}], schema=table.schema)
    reasons = {f.slide_id: f.reason for f in eigenslide.store_verify(workspace=tmp_path).failures}
    assert "1 of its tiles are stored twice" in reasons["a"]
    assert "49 rows" in reasons["c"]
    assert "1 of its vectors are not finite" in reasons["secret-1"]
