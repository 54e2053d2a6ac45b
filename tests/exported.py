"""Small PyTorch modules, and their exports. Importing this skips a test file where torch is missing."""

import importlib.util
import io
import warnings

import onnx
import pytest
from helpers import unavailable

if importlib.util.find_spec("torch") is None:
    try:
        unavailable("torch is not installed: pip install -e '.[torch]'")
    except pytest.skip.Exception as skip:
        pytest.skip(skip.msg, allow_module_level=True)

import torch
from torch import nn

torch.set_num_threads(1)


class Code(nn.Module):
    """A submodule whose `forward` is a function of the submodule and its arguments."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class Code2(Code):
    def forward(self, x, other):
        return self.function(self, x, other)


def between_linears(function, outputs=8, **attributes):
    """The function is submodule "1". Both leading axes are free."""
    net = nn.Sequential(nn.Linear(6, 8), Code(function, **attributes), nn.Linear(outputs, 3))
    return net.eval(), (torch.randn(2, 7, 6),)


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.5, 2)
    norm.weight.data.uniform_(0.5, 1.5)
    norm.bias.data.normal_()
    return norm


def cnn():
    stem = (
        nn.Conv2d(3, 8, 3, bias=False),
        batch_norm(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        batch_norm(8),
        nn.ReLU(),
    )
    neck = nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()
    head = nn.Linear(128, 16), nn.GELU(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 3)
    return nn.Sequential(*stem, *neck, *head).eval(), (torch.randn(2, 3, 12, 12),)


def blocks():
    layers = (nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)) for _ in range(5))
    return nn.Sequential(nn.Linear(6, 8), *layers).eval(), (torch.randn(2, 7, 6),)


def export(net, args, *, dynamo=False, free=1, names=None, **options):
    """Returns the model. The first `free` axes of each input are free, and the inputs are i0, i1 and so on."""
    names = names or [f"i{at}" for at in range(len(args))]
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = [dict.fromkeys(range(free), torch.export.Dim.AUTO) for _ in args]
            return torch.onnx.export(
                net, args, input_names=names, dynamic_shapes=shapes, verbose=False
            ).model_proto
        axes = {name: {at: f"axis{at}" for at in range(free)} for name in names}
        file = io.BytesIO()
        torch.onnx.export(net, args, file, dynamo=False, input_names=names, dynamic_axes=axes, **options)
    return onnx.load_from_string(file.getvalue())


def blamed(report):
    return [finding.module for finding in report.findings]
