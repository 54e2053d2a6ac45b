"""A small PyTorch module whose export, limiter.onnxtxt, is right on the example and wrong on louder inputs.

`python models/limiter.py` writes that file again.
"""

import io
from pathlib import Path

import onnx
import torch
from torch import nn


class Limiter(nn.Module):
    def forward(self, x):
        peak = x.abs().max()
        if peak > 8:  # an exporter that traces keeps only the way that the example took
            x = x * (8 / peak)
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.limiter, self.head = nn.Linear(4, 6), Limiter(), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.limiter(self.embed(x).relu()))


def numbers(*shape):
    """Returns multiples of 1/64 that look random, and are the same on every machine."""
    steps = torch.arange(1, torch.Size(shape).numel() + 1) ** 2 * 37 % 127
    return ((steps - 63) / 64).reshape(shape)


def build():
    net = Net()
    for parameter in net.parameters():
        parameter.data = numbers(*parameter.shape)
    return net.eval(), (numbers(3, 4),)


if __name__ == "__main__":
    file = io.BytesIO()
    names = {
        "input_names": ["x"],
        "output_names": ["y"],
        "dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}},
    }
    torch.onnx.export(*build(), file, dynamo=False, opset_version=20, **names)
    text = onnx.printer.to_text(onnx.load_from_string(file.getvalue()))
    Path(__file__).with_suffix(".onnxtxt").write_text(f"{text}\n")
