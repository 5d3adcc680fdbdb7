"""Running a converted network on the CPU, one stream to a core."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from eigenslide.pipelines.encoders.fidelity import Pixels, Vectors
from eigenslide.pipelines.encoders.quiet_openvino import openvino


@cache
def _core() -> Any:
    """One for the life of the process.

    Each `Core` installs a stack for signal handlers, and restores the one before when it is freed.
    Two that are freed out of order leave a stack that is gone, and the next signal is a crash.
    """
    return openvino.Core()


def processor_has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoRunner:
    """Each core works on a small batch of its own, which stays in its cache and waits for none."""

    def __init__(self, model_file: Path, *, precision: str, threads: int) -> None:
        compiled = _core().compile_model(
            model_file,
            "CPU",
            {
                "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
                "NUM_STREAMS": threads,
                "INFERENCE_NUM_THREADS": threads,
                # Ray counts a hardware thread as a CPU. It assigns no particular ones, so pinned
                # actors on one node would all crowd onto its first cores.
                "ENABLE_HYPER_THREADING": True,
                "ENABLE_CPU_PINNING": False,
            },
        )
        self.backend = f"openvino {precision}"
        self.lanes = threads
        self.batch_size, self._width = compiled.output().shape
        self._pool = ThreadPoolExecutor(threads, "encode")
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(threads):
            request = compiled.create_infer_request()
            request.get_input_tensor().data[:] = 0
            self._idle.put(request)

    def encode(self, pixels: Pixels) -> Vectors:
        """uint8 (n, input_px, input_px, 3) to float32 (n, width)."""
        vectors = np.empty((len(pixels), self._width), np.float32)
        batches = [slice(i, i + self.batch_size) for i in range(0, len(pixels), self.batch_size)]
        list(self._pool.map(lambda rows: self._infer(pixels[rows], vectors[rows]), batches))
        return vectors

    def _infer(self, pixels: Pixels, out: Vectors) -> None:
        request = self._idle.get()
        try:
            request.get_input_tensor().data[: len(pixels)] = pixels
            # `infer` ties the calling thread to one stream, which another thread may be using.
            request.start_async()
            request.wait()
            out[:] = request.get_output_tensor().data[: len(pixels)]
        finally:
            self._idle.put(request)
