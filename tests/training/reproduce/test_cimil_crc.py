import pytest
from labelled_tiles import SIDE_PX, write_tiles

import eigenslide
from eigenslide.core.errors import InputError


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_all_five_models_run_on_synthetic_tiles(tmp_path, tiny_encoder):
    result = eigenslide.reproduce_cimil_crc(
        write_tiles(tmp_path / "tiles", tiles=3),
        encoder=tiny_encoder,
        input_px=2 * SIDE_PX,
        epochs=4,
        batch_size=4,
        learning_rate=3e-3,
        folds=2,
        workspace=tmp_path,
    )
    main, tests, registered = result.tables
    ours = {row["model"]: row for row in main.rows if row["source"] == "ours"}
    assert list(ours) == ["Baseline", "CI-Baseline", "CI-CRC", "MIL-CRC", "CIMIL-CRC"]
    assert "test split" in main.title
    assert ours["Baseline"]["AUROC"] == 1
    assert (ours["CI-CRC"]["accuracy"], ours["CI-CRC"]["kappa"]) == (0.75, 0.5)
    assert [row["against"] for row in tests.rows] == ["Baseline", "CI-Baseline"]
    assert len({row["registered as"] for row in registered.rows}) == 5
    assert any("epochs 4" in note for note in result.notes)


def test_a_table_without_sides_is_refused(tmp_path):
    (tmp_path / "patients.csv").write_text("patient_id,msi\na,MSI\nb,MSS\n")
    with pytest.raises(InputError, match="no column 'side'"):
        eigenslide.reproduce_cimil_crc(tmp_path, workspace=tmp_path)
