"""Pretrained PyTorch models with an example each, for the tests and the benchmarks of exports.

They need the extras `dev` and `torch`, and download their weights from Hugging Face.
"""

import torch
import transformers


def _tokens(count):
    return torch.randint(5, 30000, (2, count), generator=torch.Generator().manual_seed(count))


def _text():
    mask = torch.arange(24) < torch.tensor([[24], [18]])
    return {"input_ids": _tokens(24), "attention_mask": mask.long()}


def _image():
    return {"pixel_values": torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))}


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval(), (), _text()


def resnet():
    return (
        transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval(),
        (),
        _image(),
    )


def vit():
    name = "google/vit-base-patch16-224"
    return transformers.AutoModelForImageClassification.from_pretrained(name).eval(), (), _image()


def distilgpt2():
    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return net.eval(), (), _text()


def t5():
    # The dynamo exporter fails on T5's other attention.
    options = {"use_cache": False, "attn_implementation": "eager"}
    net = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", **options)
    return net.eval(), (), _text() | {"decoder_input_ids": _tokens(9)}


class FirstOutput(torch.nn.Module):
    """Gives a model the positional arguments and the single result that both exporters take."""

    def __init__(self, net, names):
        super().__init__()
        self.net, self.names = net, names

    def forward(self, *tensors):
        return self.net(**dict(zip(self.names, tensors, strict=True)))[0]


def export(built, path, *, dynamo):
    """Exports with a free batch and free lengths. Returns the dynamo exporter's program."""
    net, _, example = built
    free = {name: range(2 if tensor.ndim == 2 else 1) for name, tensor in example.items()}
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free.values())
        options = {"dynamic_shapes": (shapes,), "verbose": False}
    else:
        names = {name: ["batch", "targets" if "decoder" in name else "tokens"] for name in free}
        options = {"dynamic_axes": {name: {at: names[name][at] for at in free[name]} for name in free}}
    wrapper, args = FirstOutput(net, list(example)).eval(), tuple(example.values())
    return torch.onnx.export(wrapper, args, path, input_names=list(example), dynamo=dynamo, **options)
