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


def test_a_decoder_that_differs_only_at_its_padding_passes_the_search(tmp_path):
    """Padding at the start attends to nothing. PyTorch gives zeros there, and this export a mean."""
    import pretrained

    built, path = pretrained.distilgpt2(), tmp_path / "model.onnx"
    built[0].transformer.h = built[0].transformer.h[:3]
    pretrained.export(built, path, dynamo=True)
    report = onnxcheck.compare(built, path)
    assert report.verdict == "pass" and "harmless" in [note.kind for note in report.notes]


def test_a_file_from_optimum_passes_in_int8_and_gets_an_input_that_the_example_lacks():
    import pretrained

    report = onnxcheck.compare(pretrained.minilm(), real_model("minilm_int8")[0], search=False)
    assert report.verdict == "pass" and report.generated[0].startswith("token_type_ids")
    assert report.sites[0].module.startswith(("encoder.", "embeddings."))


@pytest.mark.filterwarnings("ignore")
def test_a_decoder_generates_against_its_module_on_the_modules_cache(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=48, **sizes)).eval()

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, ids, mask, positions, *past):
            cache = transformers.DynamicCache()
            for at in range(2):
                cache.update(past[at], past[2 + at], at)
            logits = self.net(ids, mask, positions, cache, use_cache=True).logits
            return logits, *(x.keys for x in cache.layers), *(x.values for x in cache.layers)

    parts = [f"{at}.{part}" for part in ("key", "value") for at in range(2)]
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    axes |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    ids, past = torch.tensor([[1, 2, 3]]), torch.randn(4, 1, 2, 2, 16)
    args, path = (ids, torch.tensor([[0, 1, 1, 1, 1]]), ids, *past), tmp_path / "model.onnx"
    names = {"input_names": list(axes), "output_names": ["logits", *(f"present.{part}" for part in parts)]}
    torch.onnx.export(WithCache().eval(), args, path, dynamo=False, dynamic_axes=axes, **names)

    report = onnxcheck.compare(net, path, {"input_ids": ids}, generate=4)
    assert (report.verdict, report.generation.top1_agreement) == ("pass", 1)
    net.model.layers[1].self_attn.scaling *= 1.05
    assert blamed(onnxcheck.compare(net, path, {"input_ids": ids}, generate=4)) == [
        "model.layers.1.self_attn"
    ]


@pytest.mark.filterwarnings("ignore")
def test_equal_positions_of_an_encoder_and_a_decoder_mislead_no_pair(tmp_path):
    import pretrained
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    net = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=48, use_cache=False, **sizes)
    ).eval()
    ids, mask = torch.randint(48, (2, 2, 4)), torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
    built = net, (), {"input_ids": ids[0], "attention_mask": mask, "decoder_input_ids": ids[1]}
    pretrained.export(built, tmp_path / "t5.onnx", dynamo=False)
    report = onnxcheck.compare(built, tmp_path / "t5.onnx")
    assert report.verdict == "pass" and all(
        module.paired for module in report.modules if module.class_name == "Linear"
    )
