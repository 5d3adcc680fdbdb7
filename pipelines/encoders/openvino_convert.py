"""From a torch network to an OpenVINO model of one fixed shape."""

import warnings
from importlib import import_module
from typing import Any

import torch

from eigenslide.pipelines.encoders.build import skip_unused_tokens_within
from eigenslide.pipelines.encoders.quiet_openvino import openvino
from eigenslide.pipelines.encoders.speedups import use_winograd


def convert(network: torch.nn.Module, *, batch_size: int, input_px: int, precision: str) -> Any:
    """Rewrite the network in place to need less arithmetic, and export it.

    This calls the PyTorch front end itself, because `openvino.convert_model` reports usage in a
    process that imported OpenVINO before eigenslide did.
    """
    example = torch.zeros(batch_size, input_px, input_px, 3, dtype=torch.uint8)
    skip_unused_tokens_within(network)
    if precision == "fp32":
        use_winograd(network, example)
    decoder = import_module("openvino.frontend.pytorch.fx_decoder").TorchFXPythonDecoder
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.export.export(network, (example,))
        front_end = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
        graph = decoder.from_exported_program(program, dynamic_shapes=False)
        return front_end.convert(front_end.load(graph))
