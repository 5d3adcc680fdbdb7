"""The floating-point modes under which networks train."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch

Precision = Literal["auto", "fp32"]

# With fewer rows, casting the weights costs about what the faster products save.
_FEWEST_BF16_ROWS = 32


def step_dtype(precision: Precision, device: torch.device, n_rows: int) -> torch.dtype:
    """The type in which to train on `n_rows` rows."""
    mixed = precision == "auto" and n_rows >= _FEWEST_BF16_ROWS and has_native_bf16(device)
    return torch.bfloat16 if mixed else torch.float32


@cache
def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Adam's moments for an idle unit decay into denormals, which many processors are slow on."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's random numbers, and give the caller's back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield
