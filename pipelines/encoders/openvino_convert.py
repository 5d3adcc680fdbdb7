"""From a torch network to an OpenVINO model of one fixed shape."""

import warnings
from importlib import import_module
from typing import Any

import torch

from eigenslide.pipelines.encoders.build import skip_unused_tokens_within
from eigenslide.pipelines.encoders.quiet_openvino import openvino
from eigenslide.pipelines.encoders.speedups import use_winograd


def convert(network: torch.nn.Module, *, batch_size: int, input_px: int, precision: str) -> Any:
    """Rewrite the network in place to need less arithmetic, and trace it.

    This calls the PyTorch front end itself, because `openvino.convert_model` reports usage in a
    process that imported OpenVINO before eigenslide did.
    """
    example = torch.zeros(batch_size, input_px, input_px, 3, dtype=torch.uint8)
    skip_unused_tokens_within(network)
    if precision == "fp32":
        use_winograd(network, example)
    decoder = import_module("openvino.frontend.pytorch.ts_decoder").TorchScriptPythonDecoder
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = decoder(network, example_input=(example,), trace_kwargs={"check_trace": False})
        front_end = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
        unconverted = front_end.load(traced)
        (pixels,) = unconverted.get_inputs()
        unconverted.set_partial_shape(pixels, openvino.PartialShape(list(example.shape)))
        unconverted.set_element_type(pixels, openvino.Type.u8)
        return front_end.convert(unconverted)
