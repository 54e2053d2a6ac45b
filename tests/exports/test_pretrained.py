"""Pretrained modules against their exports."""

import os

import pytest
from exported import blamed, torch
from helpers import real_model

import onnxcheck

pytestmark = pytest.mark.skipif(
    not os.environ.get("ONNXCHECK_TEST_EVERYTHING"),
    reason="it downloads models: set ONNXCHECK_TEST_EVERYTHING=1",
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dynamo", "layer"),
    [
        ("minilm", True, "encoder.layer.3.attention.self.key"),
        ("resnet", False, "resnet.encoder.stages.2.layers.0.shortcut.convolution"),
        ("t5", False, "decoder.block.4.layer.1.EncDecAttention.v"),
    ],
)
def test_a_sound_export_passes_and_a_small_factor_is_found(name, dynamo, layer, tmp_path):
    import pretrained

    built, path = getattr(pretrained, name)(), tmp_path / "model.onnx"
    pretrained.export(built, path, dynamo=dynamo)
    assert onnxcheck.compare(built, path, search=False).verdict == "pass"
    with torch.no_grad():
        built[0].get_submodule(layer).weight *= 1 + 1e-5
    assert blamed(onnxcheck.compare(built, path, search=False)) == [layer]


def test_a_file_from_optimum_passes_in_int8_and_gets_an_input_that_the_example_lacks():
    import pretrained

    report = onnxcheck.compare(pretrained.minilm(), real_model("minilm_int8")[0], search=False)
    assert report.verdict == "pass" and report.generated[0].startswith("token_type_ids")
    assert report.sites[0].module.startswith(("encoder.", "embeddings."))
