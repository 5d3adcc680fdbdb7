"""Running a network with torch: on a GPU, or on the CPU when OpenVINO can't convert it.

It imports only torch and NumPy, so that it can be timed on a bare GPU host.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

log = logging.getLogger(__name__)

Pixels = NDArray[np.uint8]
Vectors = NDArray[np.float32]
Network = Callable[[Tensor], Tensor]
Check = Callable[[Callable[[Pixels], Vectors]], bool]

_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# cuDNN plans anew for each shape, so short batches on a GPU are padded to a few sizes.
_GPU_BATCH_STEP = 16
_MIN_COMPILED_GAIN = 1.05


class _Lane:
    """Buffers and a copy stream for one batch in flight."""

    def __init__(self, device: torch.device, *, batch_size: int, input_px: int, width: int) -> None:
        on_gpu = device.type == "cuda"
        shape = (batch_size, input_px, input_px, 3)
        self.staged = torch.zeros(shape, dtype=torch.uint8, pin_memory=on_gpu)
        self.pixels = self.staged.to(device)
        self.vectors = torch.zeros((batch_size, width), pin_memory=on_gpu)
        self.stream = torch.get_device_module(device).Stream()
        # A blocking event sleeps where the default one spins, which leaves the core to decoding.
        self.done = torch.cuda.Event(blocking=True) if on_gpu else torch.cpu.Event()


class TorchRunner:
    """Encodes from several threads, so that one batch's copies overlap another's arithmetic.

    All arithmetic goes through one stream, so the device holds the activations of one batch
    however many lanes there are, and several runners can share a GPU.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        device: str,
        input_px: int,
        width: int,
        batch_size: int,
        lanes: int,
        faithful: Check,
        compile_after_s: float = math.inf,
    ) -> None:
        """`faithful` says whether a function from tiles to vectors is close enough to fp32.

        The network is compiled once it has been busy for `compile_after_s`, so that only a job
        long enough to repay compilation waits for it.
        """
        self.batch_size, self.lanes = batch_size, lanes
        self._device, self._width = torch.device(device), width
        self._streams = torch.get_device_module(self._device)
        network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network: Network = network
        self._faithful = faithful
        self._dtype = torch.float32
        self._compiled: Network | None = None
        self._until_compile_s = compile_after_s
        self._launching = threading.Lock()
        self._idle: SimpleQueue[_Lane] = SimpleQueue()
        for _ in range(lanes):
            self._idle.put(
                _Lane(self._device, batch_size=batch_size, input_px=input_px, width=width)
            )

    @property
    def backend(self) -> str:
        compiled = "" if self._compiled is None else " compiled"
        return f"torch {self._device.type} {_NAMES[self._dtype]}{compiled}"

    def use_first_faithful(self, *dtypes: torch.dtype) -> None:
        """Compute in the first of these types that passes the check, or else in fp32."""
        for dtype in dtypes:
            # Not through `encode`, whose repair of overflows would hide them from the check.
            with suppress(RuntimeError):  # an operator without a kernel for this type
                if self._faithful(self._checked(self._network, dtype)):
                    self._dtype = dtype
                    return
            log.info("this encoder fails the fidelity check in %s", _NAMES[dtype])

    def encode(self, pixels: Pixels) -> Vectors:
        """uint8 (n, input_px, input_px, 3) to float32 (n, width)."""
        vectors = np.empty((len(pixels), self._width), np.float32)
        lane = self._idle.get()
        try:
            done = 0
            while done < len(pixels):
                batch = pixels[done : done + self.batch_size]
                if self._encode_batch(lane, batch, vectors[done : done + len(batch)]):
                    done += len(batch)
        finally:
            self._idle.put(lane)
        return vectors

    def _encode_batch(self, lane: _Lane, pixels: Pixels, out: Vectors) -> bool:
        """Fill `out`, or halve the batch size and return False if memory ran out."""
        started, rows = time.perf_counter(), self._padded(len(pixels))
        try:
            out[:] = self._pass(lane, pixels, rows, self._dtype)
            if self._dtype != torch.float32 and not np.isfinite(out).all():
                out[:] = self._pass(lane, pixels, rows, torch.float32)
        except torch.OutOfMemoryError:
            if rows == 1:
                raise
        else:
            self._compile_when_due(lane, busy_s=(time.perf_counter() - started) / self.lanes)
            return True
        # Only outside the handler has the traceback let go of the failed batch's tensors.
        with self._launching:
            self.batch_size = min(self.batch_size, rows // 2)
            self._compiled = None
            torch.cuda.empty_cache()
        log.info("the device ran out of memory; batches now hold %d tiles", self.batch_size)
        return False

    def _padded(self, count: int) -> int:
        step = _GPU_BATCH_STEP if self._device.type == "cuda" else 1
        return max(count, min(self.batch_size, math.ceil(count / step) * step))

    def _pass(self, lane: _Lane, pixels: Pixels, rows: int, dtype: torch.dtype) -> Vectors:
        count = len(pixels)
        lane.staged.numpy()[:count] = pixels
        try:
            with self._streams.stream(lane.stream):
                lane.pixels[:count].copy_(lane.staged[:count], non_blocking=True)
            with self._launching:
                compute = self._streams.current_stream()
                compute.wait_stream(lane.stream)
                network = self._network
                if self._compiled is not None and (rows, dtype) == (self.batch_size, self._dtype):
                    network = self._compiled
                vectors = self._forward(network, lane.pixels[:rows], dtype)
                lane.stream.wait_stream(compute)
            with self._streams.stream(lane.stream):
                lane.vectors[:count].copy_(vectors[:count], non_blocking=True)
        finally:
            # Until the copies end, neither the buffers nor the memory of `vectors` may be reused.
            lane.done.record(lane.stream)
            lane.done.synchronize()
        return lane.vectors.numpy()[:count]

    def _forward(self, network: Network, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        half = dtype != torch.float32
        with torch.no_grad(), torch.autocast(self._device.type, dtype if half else None, half):
            return network(pixels).float().contiguous()

    def _checked(
        self, network: Network, dtype: torch.dtype, *, rows: int = 1
    ) -> Callable[[Pixels], Vectors]:
        """The network as the check calls it, in batches of exactly `rows` tiles."""

        def encode(pixels: Pixels) -> Vectors:
            padded = np.resize(pixels, (math.ceil(len(pixels) / rows) * rows, *pixels.shape[1:]))
            batches = torch.from_numpy(padded).to(self._device).split(rows)
            vectors = torch.cat([self._forward(network, batch, dtype) for batch in batches])
            return vectors[: len(pixels)].cpu().numpy()

        return encode

    def _compile_when_due(self, lane: _Lane, *, busy_s: float) -> None:
        with self._launching:
            self._until_compile_s -= busy_s
            if self._until_compile_s > 0:
                return
            self._until_compile_s = math.inf
            try:
                self._compiled = self._compile(lane.pixels[: self.batch_size])
            except Exception as error:  # a missing C compiler, an unknown operator, no memory
                log.info("the encoder runs uncompiled: %s", error)

    def _compile(self, batch: Tensor) -> Network | None:
        """The compiled network, if it is faithful and faster."""
        compiled = torch.compile(self._network, dynamic=False)
        if not self._faithful(self._checked(compiled, self._dtype, rows=len(batch))):
            return None
        gain = self._seconds(self._network, batch) / self._seconds(compiled, batch)
        return compiled if gain >= _MIN_COMPILED_GAIN else None

    def _seconds(self, network: Network, batch: Tensor) -> float:
        times = []
        for _ in range(4):
            self._streams.synchronize()
            started = time.perf_counter()
            self._forward(network, batch, self._dtype)
            self._streams.synchronize()
            times.append(time.perf_counter() - started)
        return min(times)
