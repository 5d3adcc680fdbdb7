"""Choosing the fastest way to run an encoder that still gives plain fp32's vectors.

torch and OpenVINO are imported late, so that an encoder that is already converted needs no torch.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from eigenslide.core.errors import InputError, JobError
from eigenslide.pipelines.encoders.fidelity import Pixels, Probes, Vectors, probe_tiles
from eigenslide.pipelines.encoders.resolve import PIXELS, EncoderSpec
from eigenslide.pipelines.encoders.weights import build_key, cached_folder
from eigenslide.store.recipe import Encoding

log = logging.getLogger(__name__)

_CPU_BATCH_SIZE = 2
_GPU_BATCH_SIZE = 128
# One batch going up, one being computed, and one coming down or being refilled.
_GPU_LANES = 3
_COMPILE_AFTER_S = 300

_RANDOM_ARCHITECTURE = "resnet10t"
_RANDOM_OPTIONS: dict[str, Any] = {"stem_width": 8, "channels": [16, 16, 32, 64]}


class Encoder(Protocol):
    """A loaded encoder."""

    @property
    def batch_size(self) -> int:
        """The best number of tiles for one call. It falls if a GPU runs out of memory."""

    @property
    def lanes(self) -> int:
        """How many threads should be calling `encode` to keep the device busy."""

    @property
    def backend(self) -> str:
        """Back end and precision, such as `openvino fp32`."""

    def encode(self, pixels: Pixels) -> Vectors:
        """uint8 (n, input_px, input_px, 3) to float32 (n, width). Blocking and thread-safe."""


class PixelEncoder:
    """Lays a tile out row by row, as red, green and blue from 0 to 255."""

    batch_size = 16
    lanes = 1
    backend = PIXELS

    def encode(self, pixels: Pixels) -> Vectors:
        return pixels.reshape(len(pixels), -1).astype(np.float32)


def load_encoder(
    spec: EncoderSpec,
    *,
    device: Literal["cpu", "cuda"],
    precision: Literal["auto", "fp32"],
    threads: int,
) -> Encoder:
    """Load an encoder on this node. `threads` is how many cores it may keep busy."""
    if spec.encoding.library == PIXELS:
        return PixelEncoder()
    if device == "cpu" and (encoder := _with_openvino(spec.encoding, precision, threads)):
        return encoder
    return _with_torch(spec, device, precision, threads)


def local_device(asked: Literal["auto", "cpu", "cuda"]) -> Literal["cpu", "cuda"]:
    """The device for an encoder in this process. On a cluster, Ray says which there are."""
    if asked != "auto":
        return asked
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _with_openvino(encoding: Encoding, precision: str, threads: int) -> Encoder | None:
    from eigenslide.pipelines.encoders.openvino_runner import OpenVinoRunner, processor_has_bf16

    probes = _probes(encoding)
    half = precision == "auto" and processor_has_bf16()
    for candidate in ("bf16", "fp32") if half else ("fp32",):
        try:
            model_file = _converted(encoding, candidate)
            runner = OpenVinoRunner(model_file, precision=candidate, threads=threads)
            if probes.passed_by(runner.encode):
                return runner
            reason = "its vectors are too far from plain fp32's"
        except RuntimeError as error:
            reason = str(error)
        log.info("%s doesn't run on OpenVINO in %s: %s", encoding.name, candidate, reason)
    log.warning("OpenVINO can't run %s, so torch does, more slowly", encoding.name)
    return None


def _with_torch(spec: EncoderSpec, device: str, precision: str, threads: int) -> Encoder:
    import torch

    from eigenslide.pipelines.encoders.build import build_network, skip_unused_tokens_within
    from eigenslide.pipelines.encoders.torch_runner import TorchRunner

    encoding, on_gpu = spec.encoding, device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise InputError("a GPU was asked for, but torch finds none on this node; use the CPU")
    torch.set_num_threads(threads)
    probes = _probes(encoding)
    network = build_network(encoding)
    skip_unused_tokens_within(network)
    try:
        runner = TorchRunner(
            network,
            device=device,
            input_px=encoding.input_px,
            width=spec.width,
            batch_size=_GPU_BATCH_SIZE if on_gpu else 2 * threads,
            lanes=_GPU_LANES if on_gpu else 2,
            faithful=probes.passed_by,
            compile_after_s=_COMPILE_AFTER_S if on_gpu else np.inf,
        )
        if on_gpu and precision == "auto":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            runner.use_first_faithful(torch.float16, *([torch.bfloat16] if has_bf16 else []))
        faithful = probes.passed_by(runner.encode)
    except torch.OutOfMemoryError:
        raise JobError(
            f"encoder {encoding.name!r} doesn't fit in the GPU's free memory; give each actor a "
            "larger share of a GPU, or choose a smaller encoder"
        ) from None
    if not faithful:
        raise JobError(
            f"{runner.backend} gives other vectors for {encoding.name!r} than plain torch on the "
            "CPU; check this node's drivers, or use another device"
        )
    return runner


def _probes(encoding: Encoding) -> Probes:
    def make(folder: Path) -> None:
        import torch

        from eigenslide.pipelines.encoders.build import build_network

        pixels = probe_tiles(encoding.input_px)
        network = build_network(encoding)
        reference = torch.cat([network(tile) for tile in torch.from_numpy(pixels).split(1)])
        if not reference.isfinite().all():
            raise InputError(f"encoder {encoding.name!r} gives NaN or infinity; check its weights")
        np.savez(folder / "probes.npz", pixels=pixels, reference=reference.numpy())

    with np.load(
        cached_folder("probes", build_key(encoding.identity()), make) / "probes.npz"
    ) as saved:
        return Probes(**saved)


def _converted(encoding: Encoding, precision: str) -> Path:
    """The converted model's file. Raises RuntimeError for a network that won't convert."""

    def make(folder: Path) -> None:
        from eigenslide.pipelines.encoders.build import build_network
        from eigenslide.pipelines.encoders.openvino_convert import convert
        from eigenslide.pipelines.encoders.quiet_openvino import openvino

        network = build_network(encoding)
        try:
            model = convert(
                network, batch_size=_CPU_BATCH_SIZE, input_px=encoding.input_px, precision=precision
            )
        except Exception as error:  # the front end's errors share no narrower base
            # Running out of memory says nothing about the network, so it is not remembered.
            if isinstance(error, MemoryError) or "alloc" in str(error):
                raise
            (folder / "failure").write_text(str(error), encoding="utf-8")
        else:
            openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    folder = cached_folder("openvino", build_key(encoding.identity(), precision), make)
    if (folder / "failure").exists():
        raise RuntimeError((folder / "failure").read_text(encoding="utf-8"))
    return folder / "model.xml"


def write_random_encoder(folder: str | os.PathLike[str], *, seed: int = 0) -> Path:
    """Save a tiny CNN with seeded weights as a local encoder, and return its folder.

    It takes 224 px and gives 64 values. Random filters respond to colour and texture, which is
    enough for a planted signal and of no use for real studies.
    """
    import timm
    import torch
    from safetensors.torch import save_file

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = timm.create_model(_RANDOM_ARCHITECTURE, num_classes=0, **_RANDOM_OPTIONS)
        # timm's start silences every residual branch, which would leave few filters for texture.
        for name, weight in model.named_parameters():
            if weight.ndim == 4:
                torch.nn.init.kaiming_normal_(weight, nonlinearity="relu")
            elif name.endswith("weight"):
                torch.nn.init.ones_(weight)
    path = Path(folder).resolve()
    path.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), path / "model.safetensors")
    config = {
        "architecture": _RANDOM_ARCHITECTURE,
        "model_args": _RANDOM_OPTIONS,
        "pretrained_cfg": {"input_size": [3, 224, 224]},
    }
    (path / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return path
