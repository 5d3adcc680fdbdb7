import json

import pytest
import torch

from eigenslide.pipelines.encoders import RECOMMENDED
from eigenslide.pipelines.encoders.build import assemble, output_width
from eigenslide.pipelines.encoders.records import catalogue, find_record
from eigenslide.store.recipe import Encoding

# These take their options from the checkpoint's config.json. Only the width matters here.
STAND_INS = {
    "midnight": {"hidden_size": 1536, "num_attention_heads": 24, "use_swiglu_ffn": True},
    "phikon": {"hidden_size": 768},
    "phikon-v2": {"hidden_size": 1024, "num_attention_heads": 16, "patch_size": 16},
}
MILLIONS_OF_WEIGHTS = {
    "uni": 303,
    "uni2-h": 681,
    "virchow": 631,
    "virchow2": 631,
    "gigapath": 1135,
    "h-optimus-0": 1135,
}


@pytest.mark.parametrize("record", catalogue(), ids=lambda record: record.name)
def test_a_record_builds_and_gives_its_width(record):
    options = record.options
    if record.library == "transformers":
        options = STAND_INS[record.name] | {"num_hidden_layers": 1}
    fields = record.model_dump(include=set(Encoding.model_fields))
    encoding = Encoding(**fields | {"options": json.dumps(options), "weights_sha256": ""})
    with torch.device("meta"):
        network = assemble(encoding, None)
        millions = sum(weight.numel() for weight in network.parameters()) / 1e6
        if hasattr(network.backbone, "blocks"):
            del network.backbone.blocks[1:]
        assert output_width(network, encoding) == record.width
    if record.name in MILLIONS_OF_WEIGHTS:
        assert round(millions) == MILLIONS_OF_WEIGHTS[record.name]


def test_recommendations_are_in_the_catalogue():
    assert all(find_record(name) for name in RECOMMENDED)


def test_a_hub_id_finds_its_record_unless_that_is_cut_short():
    assert find_record("hf-hub:paige-ai/Virchow2").name == "virchow2"
    assert find_record("hf-hub:timm/resnet50.tv_in1k") is None
