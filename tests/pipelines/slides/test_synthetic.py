import pytest
from slide_files import tiles_of

from eigenslide.pipelines.slides import write_synthetic_slide
from eigenslide.store.recipe import Tiling


@pytest.mark.parametrize("seed", range(2))
def test_planting_darkens_its_box_and_leaves_the_tile_count_alone(tmp_path, seed):
    assert write_synthetic_slide(tmp_path / "plain.svs", seed=seed, planted=False) == []
    (box,) = write_synthetic_slide(tmp_path / "planted.svs", seed=seed, planted=True)
    plain = tiles_of(tmp_path / "plain.svs", Tiling())
    planted = tiles_of(tmp_path / "planted.svs", Tiling(), reader="openslide")
    assert plain.keys() == planted.keys()
    assert 30 <= len(plain) <= 40
    for (x, y), tile in planted.items():
        inside = box.x <= x < box.x + box.width and box.y <= y < box.y + box.height
        assert (plain[x, y].mean() - tile.mean() > 20) == inside
