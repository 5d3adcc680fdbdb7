"""The GPU's code, run on every device that there is."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from eigenslide.pipelines.encoders.fidelity import Probes
from eigenslide.pipelines.encoders.torch_runner import TorchRunner

TILES = np.random.default_rng(0).integers(0, 100, (40, 2, 2, 3), np.uint8)


class Linear(nn.Module):
    """Sums a tile's values, times `gain`, and runs out of memory above `fits` tiles."""

    def __init__(self, *, gain=1.0, fits=1000, delay_s=0.0):
        super().__init__()
        self.weights = nn.Buffer(torch.ones(12, 12).triu() * gain)
        self.fits, self.delay_s = fits, delay_s

    def forward(self, pixels):
        if len(pixels) > self.fits:
            raise torch.OutOfMemoryError
        time.sleep(self.delay_s)
        return pixels.flatten(1).float() @ self.weights


def exact(pixels, gain=1.0):
    return pixels.reshape(len(pixels), 12).cumsum(axis=1, dtype=np.float32) * gain


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def runner(request):
    def make(network, **options):
        return TorchRunner(
            network,
            device=request.param,
            input_px=2,
            width=12,
            batch_size=8,
            lanes=3,
            faithful=Probes(TILES[:5], exact(TILES[:5])).passed_by,
            **options,
        )

    return make


@pytest.mark.parametrize(("fits", "batch_size"), [(1000, 8), (3, 3)])
def test_threads_get_their_own_vectors_while_the_batch_backs_off(runner, fits, batch_size):
    encoder = runner(Linear(fits=fits))
    with ThreadPoolExecutor(6) as pool:
        for start, vectors in enumerate(pool.map(encoder.encode, [TILES[i:] for i in range(41)])):
            np.testing.assert_array_equal(vectors, exact(TILES[start:]))
    assert batch_size // 2 < encoder.batch_size <= batch_size


def test_no_room_for_one_tile_is_an_error_that_frees_its_lane(runner):
    encoder = runner(Linear(fits=0))
    for _ in range(encoder.lanes + 1):
        with pytest.raises(torch.OutOfMemoryError):
            encoder.encode(TILES)


@pytest.mark.parametrize(
    ("gain", "dtypes", "chosen"),
    [
        (1, [torch.float16, torch.bfloat16], "fp16"),
        (1000, [torch.float16, torch.bfloat16], "bf16"),
        (1000, [torch.float16], "fp32"),
    ],
)
def test_precision_steps_down_until_the_check_passes(runner, gain, dtypes, chosen):
    encoder = runner(Linear(gain=gain))
    encoder.use_first_faithful(*dtypes)
    assert encoder.backend.endswith(chosen)
    np.testing.assert_allclose(encoder.encode(TILES), exact(TILES, gain), rtol=0.01)


def test_an_overflow_that_the_probes_missed_is_computed_again_in_fp32(runner):
    encoder = runner(Linear(gain=50))
    encoder.use_first_faithful(torch.float16)
    bright = np.full_like(TILES, 255)
    assert encoder.backend.endswith("fp16")
    np.testing.assert_array_equal(encoder.encode(bright), exact(bright, 50))


def fails(_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize("outcome", ["faster", "slower", "wrong", "fails"])
def test_a_compiled_network_is_kept_only_if_faster_and_faithful(runner, monkeypatch, outcome):
    def compile_(network, **_):
        compiled = Linear(delay_s=0.04 * (outcome == "slower")).to(network.weights.device)
        return {"wrong": lambda pixels: -compiled(pixels), "fails": fails}.get(outcome, compiled)

    monkeypatch.setattr(torch, "compile", compile_)
    encoder = runner(Linear(delay_s=0.01), compile_after_s=0)
    np.testing.assert_array_equal(encoder.encode(TILES[:19]), exact(TILES[:19]))
    assert encoder.backend.endswith("compiled") == (outcome == "faster")
