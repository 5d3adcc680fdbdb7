from pathlib import Path

import numpy as np
import pytest

from eigenslide.pipelines.encoders import fidelity
from eigenslide.pipelines.encoders.fidelity import Probes, probe_tiles


@pytest.mark.parametrize("fault", [np.nan, np.inf, 0, -1])
def test_one_bad_vector_fails_the_check(fault):
    probes = Probes(probe_tiles(32, count=2), np.ones((2, 3), np.float32))
    assert probes.passed_by(lambda _: np.array([[1, 1, 1], [1, 1, 1.01]]))
    assert not probes.passed_by(lambda _: np.array([[1, 1, 1], [fault] * 3]))


def test_the_gpu_benchmarks_modules_load_without_eigenslide():
    for name in ("fidelity", "network", "speedups", "torch_runner"):
        source = Path(fidelity.__file__).with_name(f"{name}.py").read_text()
        assert "from eigenslide" not in source
