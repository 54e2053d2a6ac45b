"""Knows what ONNX's schemas do not say: what an old version of an op implies, and which spellings mean the same.

Each rule edits the settings of one node, for `meaning.settings_of`. It leaves alone what it cannot read, such as
an input that is only known at run time, or an attribute of the wrong type in an invalid model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

Settings = dict[str, Any]

RENAMED_OPS = {"Upsample": "Resize", "Scatter": "ScatterElements"}
RENAMED_SETTINGS = {
    ("BatchNormalization", "mean"): "input_mean",
    ("BatchNormalization", "var"): "input_var",
    ("Pad", "value"): "constant_value",
    ("TopK", "K"): "k",
}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Spelling(NamedTuple):
    """What a rule knows of a node besides its settings."""

    node: ir.Node
    opset: int
    rank: int | None  # of the first input


Rule = Callable[[Settings, Spelling], None]
_RULES: dict[str, Rule] = {}


def respell(op_type: str, settings: Settings, spelling: Spelling) -> None:
    """Brings the settings of a node of the standard domain into the one form that all its spellings share."""
    if rule := _RULES.get("Reduce" if op_type.startswith("Reduce") else op_type):
        rule(settings, spelling)
    if op_type not in ("Unsqueeze", "OneHot", "ConcatFromSequence"):  # theirs are axes of the result
        _count_from_front(settings, spelling.rank)


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _numbers(value: Any) -> list[Any] | None:
    """Returns a setting as a flat list, if it is made of numbers."""
    if not isinstance(value, int | float | list | np.ndarray):
        return None
    numbers: list[Any] = np.ravel(value).tolist()
    return numbers if all(isinstance(x, int | float) for x in numbers) else None


def _is(settings: Settings, name: str, *values: object) -> bool:
    return isinstance(settings.get(name), str | int) and settings[name] in values


def _drop(settings: Settings, *names: str) -> None:
    for name in names:
        settings.pop(name, None)


def _drop_if_empty(settings: Settings, *names: str) -> None:
    _drop(settings, *(name for name in names if _numbers(settings.get(name)) == []))


def _neutral(settings: Settings, name: str, value: int) -> None:
    """Writes a list that is left out, or that has the default on every axis, as that one number."""
    numbers = _numbers(settings.get(name, value))
    if numbers is not None and all(x == value for x in numbers):
        settings[name] = value


def _count_from_front(settings: Settings, rank: int | None) -> None:
    for name in ("axis", "axes"):
        if (axes := _numbers(settings.get(name))) is not None:
            axes = [axis + rank if rank and axis < 0 else axis for axis in axes]
            settings[name] = axes[0] if name == "axis" and len(axes) == 1 else axes


def _unordered_axes(settings: Settings, rank: int | None) -> None:
    _count_from_front(settings, rank)
    if axes := _numbers(settings.get("axes")):
        settings["axes"] = sorted(axes)


@_rule("Resize")
def _resize(settings: Settings, spelling: Spelling) -> None:
    if spelling.opset < 11:
        shrinks = any(scale < 1 for scale in _numbers(settings.get("scales")) or ())
        grows = any(scale > 1 for scale in _numbers(settings.get("scales")) or ())
        rounding = (
            "floor" if not shrinks else "floor where it grows, ceil where it shrinks" if grows else "ceil"
        )
        settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    if _is(settings, "mode", "bilinear"):
        settings["mode"] = "linear"
    _drop_if_empty(settings, "roi", "scales", "sizes")
    if not _is(settings, "mode", "nearest"):
        _drop(settings, "nearest_mode")
    if not _is(settings, "mode", "cubic"):
        _drop(settings, "cubic_coeff_a")
    if not _is(settings, "coordinate_transformation_mode", "tf_crop_and_resize"):
        _drop(settings, "roi", "extrapolation_value")


@_rule("RoiAlign")
def _roi_align(settings: Settings, spelling: Spelling) -> None:
    if spelling.opset < 16:
        settings["coordinate_transformation_mode"] = "output_half_pixel"


@_rule("GridSample")
def _grid_sample(settings: Settings, spelling: Spelling) -> None:
    if spelling.opset < 20 and _is(settings, "mode", "bilinear", "bicubic"):
        settings["mode"] = settings["mode"].removeprefix("bi")


@_rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(settings: Settings, spelling: Spelling) -> None:
    _count_from_front(settings, spelling.rank)
    if spelling.opset < 13 and not _is(settings, "axis", -1, (spelling.rank or 0) - 1):
        settings["axis"] = f"{settings.get('axis')} and all later ones together"


@_rule("GroupNormalization")
def _group_normalization(settings: Settings, spelling: Spelling) -> None:
    """Until opset 21, the scale and the bias have an element for each group, and from then on for each channel."""
    if spelling.opset >= 21:
        return
    first = spelling.node.inputs[0] if spelling.node.inputs else None
    channels = first.shape[1] if first and first.shape and len(first.shape) > 1 else None
    for name in ("scale", "bias"):
        data = settings.get(name)
        if isinstance(channels, int) and isinstance(data, np.ndarray) and 0 < data.size <= channels:
            settings[name] = np.repeat(data, channels // data.size)
        else:
            settings[f"{name} is per group"] = 1


@_rule("DFT")
def _dft(settings: Settings, spelling: Spelling) -> None:
    if spelling.opset >= 20 and not any(spelling.node.inputs[2:]):
        settings["axis"] = -2


@_rule("Clip")
def _clip(settings: Settings, spelling: Spelling) -> None:
    """A bound that is left out is the end of the type's range, which the old attributes had as their default."""
    for name, end in (("min", -_LARGEST_FLOAT), ("max", _LARGEST_FLOAT)):
        is_float64 = getattr(settings.get(name), "dtype", None) == np.float64
        if _numbers(settings.get(name)) == [end] and not is_float64:
            del settings[name]


@_rule("Pad")
def _pad(settings: Settings, spelling: Spelling) -> None:
    if _numbers(settings.get("constant_value")) == []:
        settings["constant_value"] = 0.0
    if not _is(settings, "mode", "constant"):
        _drop(settings, "constant_value")
    _count_from_front(settings, spelling.rank)
    if _numbers(settings.get("axes")) == list(range(spelling.rank or 0)):
        del settings["axes"]


@_rule("Slice")
def _slice(settings: Settings, spelling: Spelling) -> None:
    _neutral(settings, "steps", 1)
    if starts := _numbers(settings.get("starts")):
        settings.setdefault("axes", list(range(len(starts))))


@_rule("Split")
def _split(settings: Settings, spelling: Spelling) -> None:
    _drop(settings, "num_outputs")
    sizes = _numbers(settings.get("split"))
    if "split" not in settings or (sizes is not None and len(set(sizes)) <= 1):
        settings["split"] = f"{len(spelling.node.outputs)} equal parts"


@_rule("Reduce")
def _reduce(settings: Settings, spelling: Spelling) -> None:
    _drop_if_empty(settings, "axes")
    _unordered_axes(settings, spelling.rank)
    if isinstance(settings.get("axes"), ir.Value):  # it may turn out to be empty
        return
    if "axes" not in settings:
        settings["axes"] = "none" if _is(settings, "noop_with_empty_axes", 1) else "all"
    elif _numbers(settings["axes"]) == list(range(spelling.rank or 0)):
        settings["axes"] = "all"
    _drop(settings, "noop_with_empty_axes")


@_rule("Squeeze")
def _squeeze(settings: Settings, spelling: Spelling) -> None:
    _unordered_axes(settings, spelling.rank)


@_rule("Unsqueeze")
def _unsqueeze(settings: Settings, spelling: Spelling) -> None:
    added = len(_numbers(settings.get("axes")) or ())
    _unordered_axes(settings, None if spelling.rank is None else spelling.rank + added)


@_rule("Transpose")
def _transpose(settings: Settings, spelling: Spelling) -> None:
    if spelling.rank is not None:
        settings.setdefault("perm", list(reversed(range(spelling.rank))))


@_rule("Dropout")
def _dropout(settings: Settings, spelling: Spelling) -> None:
    if _numbers(settings.get("training_mode", 0)) == [0]:
        _drop(settings, "ratio", "seed")
        settings["training_mode"] = 0


@_rule("BatchNormalization")
def _batch_normalization(settings: Settings, spelling: Spelling) -> None:
    if spelling.opset < 14 and any(value.name for value in spelling.node.outputs[1:]):
        settings["training_mode"] = 1
    if _is(settings, "training_mode", 0):
        _drop(settings, "momentum")


@_rule("AveragePool", "LpPool", "MaxPool")
def _window(settings: Settings, spelling: Spelling) -> None:
    _neutral(settings, "strides", 1)
    _neutral(settings, "dilations", 1)
    _neutral(settings, "pads", 0)


@_rule("Conv", "ConvInteger", "ConvTranspose", "QLinearConv")
def _convolution(settings: Settings, spelling: Spelling) -> None:
    _window(settings, spelling)
    weight = settings.get("W", settings.get("w"))
    shape = getattr(weight, "shape", None)
    if shape is not None and _numbers(settings.get("kernel_shape")) == list(shape[2:]):
        del settings["kernel_shape"]
    if _is(settings, "auto_pad", "VALID") and _is(settings, "pads", 0):
        settings["auto_pad"] = "NOTSET"
    if spelling.node.op_type == "ConvTranspose":
        _neutral(settings, "output_padding", 0)


@_rule("QuantizeLinear", "DequantizeLinear")
def _quantizer(settings: Settings, spelling: Spelling) -> None:
    scale = settings.get("y_scale", settings.get("x_scale"))
    if isinstance(scale, np.ndarray) and scale.size == 1:
        _drop(settings, "axis")
