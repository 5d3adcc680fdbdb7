import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from eigenslide.core.errors import InputError
from eigenslide.pipelines.encoders import (
    load_encoder,
    openvino_convert,
    openvino_runner,
    resolve_encoder,
    write_random_encoder,
)
from eigenslide.pipelines.encoders.fidelity import Probes, probe_tiles

WARM_START = """
import json, sys
sockets = []
def refuse(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        sockets.append(event)
        raise OSError(event)
sys.addaudithook(refuse)
from eigenslide.pipelines.encoders import load_encoder, resolve_encoder
spec = resolve_encoder(sys.argv[1])
resolved = list(sys.modules)
load_encoder(spec, device="cpu", precision="fp32", threads=1)
print(json.dumps([resolved, list(sys.modules), sockets]))
"""


def on_cpu(folder, *, precision="fp32", threads=1):
    spec = resolve_encoder(str(folder))
    return load_encoder(spec, device="cpu", precision=precision, threads=threads)


@pytest.mark.parametrize(
    "options", [{}, {"architecture": "resnet10t", "side_px": 56, "channels": [64, 8, 8, 8]}]
)
def test_openvino_gives_timms_vectors_for_any_count_from_any_thread(save_timm, normalised, options):
    model, folder = save_timm(**options)
    tiles = probe_tiles(options.get("side_px", 32), count=9)
    expected = model(normalised(tiles)).numpy()
    encoder = on_cpu(folder, threads=2)
    assert (encoder.backend, encoder.lanes) == ("openvino fp32", 2)
    with ThreadPoolExecutor(5) as pool:
        for start, vectors in enumerate(pool.map(encoder.encode, [tiles[i:] for i in range(10)])):
            assert vectors.dtype == np.float32
            np.testing.assert_allclose(vectors, expected[start:], atol=1e-4 * expected.max())


def test_a_warm_start_needs_no_torch_and_reports_to_nobody(cnn_folder, tmp_path):
    on_cpu(cnn_folder)
    # OpenVINO's telemetry is silent under CI, and otherwise keeps its client id in the home folder.
    environment = {key: value for key, value in os.environ.items() if key != "CI"}
    output = subprocess.check_output(
        [sys.executable, "-c", WARM_START, str(cnn_folder)],
        env=environment | {"HOME": str(tmp_path)},
    )
    resolved, loaded, sockets = json.loads(output)
    assert not {"torch", "timm", "openvino", "huggingface_hub"} & set(resolved)
    assert not {"torch", "timm", "openvino_telemetry"} & set(loaded)
    assert not sockets
    assert not list(tmp_path.iterdir())


DROPS_TWO_ENCODERS = """
import gc, signal, sys
from eigenslide.pipelines.encoders import load_encoder, resolve_encoder
spec = resolve_encoder(sys.argv[1])
loaded = [load_encoder(spec, device="cpu", precision="fp32", threads=1) for _ in range(2)]
while loaded:
    del loaded[0]
    gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
"""


def test_a_signal_is_handled_after_encoders_were_dropped_in_any_order(cnn_folder):
    on_cpu(cnn_folder)
    subprocess.run([sys.executable, "-c", DROPS_TWO_ENCODERS, str(cnn_folder)], check=True)


def test_converting_imports_no_telemetry(save_timm):
    on_cpu(save_timm(depth=1)[1])
    assert "openvino_telemetry" not in sys.modules


@pytest.mark.parametrize(("noise", "backend"), [(0, "openvino bf16"), (5, "openvino fp32")])
def test_bf16_is_used_only_if_it_passes_the_check(cnn_folder, monkeypatch, noise, backend):
    class SimulatedBf16(openvino_runner.OpenVinoRunner):
        def __init__(self, model_file, *, precision, threads):
            super().__init__(model_file, precision="fp32", threads=threads)
            self.backend = f"openvino {precision}"

        def encode(self, pixels):
            return super().encode(pixels) + noise * self.backend.endswith("bf16")

    monkeypatch.setattr(openvino_runner, "processor_has_bf16", lambda: True)
    monkeypatch.setattr(openvino_runner, "OpenVinoRunner", SimulatedBf16)
    assert on_cpu(cnn_folder, precision="auto").backend == backend
    assert on_cpu(cnn_folder, precision="fp32").backend == "openvino fp32"


def test_torch_runs_what_will_not_convert(save_timm, normalised, monkeypatch):
    attempts = []

    def refuse(*_, **__):
        attempts.append(1)
        raise NotImplementedError("no such operator")

    monkeypatch.setattr(openvino_convert, "convert", refuse)
    model, folder = save_timm(depth=3)
    on_cpu(folder)
    encoder, tiles = on_cpu(folder), probe_tiles(32)
    assert (encoder.backend, attempts) == ("torch cpu fp32", [1])
    np.testing.assert_allclose(encoder.encode(tiles), model(normalised(tiles)), atol=1e-4)


def test_weights_that_give_nan_are_refused(tmp_path):
    file = write_random_encoder(tmp_path) / "model.safetensors"
    save_file(load_file(file) | {"bn1.bias": torch.full((16,), torch.nan)}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    with pytest.raises(InputError, match="NaN"):
        on_cpu(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_absent_gpu_is_refused(cnn_folder):
    with pytest.raises(InputError, match="GPU"):
        load_encoder(resolve_encoder(str(cnn_folder)), device="cuda", precision="auto", threads=1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_gives_the_cpus_vectors_from_every_lane(cnn_folder):
    spec = resolve_encoder(str(cnn_folder))
    encoder = load_encoder(spec, device="cuda", precision="auto", threads=1)
    tiles = probe_tiles(224, count=150)
    reference = on_cpu(cnn_folder).encode(tiles)
    parts = [Probes(tiles[start:], reference[start:]) for start in range(0, 150, 7)]
    with ThreadPoolExecutor(encoder.lanes) as pool:
        assert all(pool.map(lambda part: part.passed_by(encoder.encode), parts))


def test_the_random_encoder_tells_colour_and_texture_apart(cnn_folder):
    noise = np.random.default_rng(0).normal(size=(4, 224, 224, 1))
    colours = np.array([[200, 130, 190]] * 3 + [[130, 90, 190]])[:, None, None]
    tiles = np.clip(colours + noise * np.reshape([5, 5, 30, 5], (4, 1, 1, 1)), 0, 255)
    vectors = on_cpu(cnn_folder).encode(tiles.astype(np.uint8))
    _, alike, rougher, bluer = np.linalg.norm(vectors - vectors[0], axis=1)
    assert min(rougher, bluer) > 10 * alike
