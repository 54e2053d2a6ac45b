"""Ops that slide a window over an image, or sample it."""

from math import prod
from typing import Any

import numpy as np

from onnxcheck.cases.generators import generates
from onnxcheck.cases.sketch import Sketch


def window(d: Sketch, *, dilated: bool = True) -> tuple[list[int], dict[str, Any]]:
    """The size of an image, and the attributes of a window that fits it."""
    rank = d.pick(1, 2, 2, 2, 3)
    kernel = d.several(rank, 1, 3 if rank == 3 else 4)
    dilations = d.maybe(d.several(rank, 1, 3)) if dilated and d.has("dilations") else None
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations or [1] * rank, strict=True)]
    auto_pad = d.pick(None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = [d.between(0, size - 1) for size in kernel * 2]
    attributes = {
        "kernel_shape": kernel,
        "dilations": dilations,
        "strides": d.maybe([d.between(1, min(size + 1, 3)) for size in reach]),
        "auto_pad": auto_pad,
        "pads": d.maybe(pads) if auto_pad in (None, "NOTSET") else None,
    }
    return [size + d.between(0, 5) * (d.flavour != "scalar") for size in reach], attributes


def convolution(d: Sketch) -> tuple[list[int], list[int], dict[str, Any]]:
    """The shapes of the image and the weights, and the attributes."""
    (batch, channels, filters), (size, attributes) = d.sizes(3, may_be_empty=1), window(d)
    group = d.pick(1, 1, 2, 3)
    if d.chance(0.2):  # depthwise
        group, channels, filters = channels, 1, d.pick(1, 1, 2)
    weights = [filters * group, channels, *attributes["kernel_shape"]]
    attributes |= {"group": group, "kernel_shape": d.maybe(attributes["kernel_shape"])}
    return [min(batch, 3), channels * group, *size], weights, attributes


@generates("Conv", rounds=8)
def conv(d: Sketch) -> None:
    x, w, attributes = convolution(d)
    d.node(d.values(x), d.uniform(w), d.maybe(d.uniform(w[:1])), **attributes)


@generates("ConvTranspose", rounds=8)
def conv_transpose(d: Sketch) -> None:
    x, (filters, _, *kernel), attributes = convolution(d)
    strides, gaps = (np.array(attributes[name] or [1] * len(kernel)) for name in ("strides", "dilations"))
    if d.chance(0.3):
        attributes["output_padding"] = [d.between(0, stride - 1) for stride in strides]
    elif not attributes["pads"] and attributes["auto_pad"] != "VALID" and d.chance(0.3):
        full = (np.array(x[2:]) - 1) * strides + (np.array(kernel) - 1) * gaps + 1
        attributes["output_shape"] = [max(size - d.between(0, 2), 1) for size in full.tolist()]
    w = d.uniform([x[1], filters // attributes["group"], *kernel])
    d.node(d.values(x), w, d.maybe(d.uniform([filters])), **attributes)


@generates("DeformConv", rounds=4, without=["empty", "special", "extreme"])
def deform_conv(d: Sketch) -> None:
    (batch, channels, filters), group, parts = d.sizes(3), d.between(1, 2), d.between(1, 2)
    kernel, gaps, strides = (np.array(d.several(2, 1, top)) for top in (3, 2, 2))
    pads, extra = d.several(4, 0, 1), np.array(d.several(2, 0, 4))
    batch, out = min(batch, 3), (extra + pads[:2] + pads[2:]) // strides + 1
    d.node(
        d.values([batch, channels * group * parts, *((kernel - 1) * gaps + 1 + extra)]),
        d.uniform([filters * group, channels * parts, *kernel]),
        d.values([batch, parts * kernel.prod() * 2, *out], within=(-2, 2)),
        d.maybe(d.uniform([filters * group])),
        d.maybe(d.uniform([batch, parts * kernel.prod(), *out], 0, 1)),
        dilations=gaps.tolist(),
        strides=strides.tolist(),
        pads=pads,
        group=group,
        offset_group=parts,
        kernel_shape=d.maybe(kernel.tolist()),
    )


@generates("CausalConvWithState", rounds=2, without=["empty", "special"])
def causal_conv(d: Sketch) -> None:
    (batch, channels, length), size = d.sizes(3), d.between(2, 4)
    optional = d.maybe(d.uniform([channels])), d.maybe(d.values([batch, channels, size - 1]))
    x, w = d.values([batch, channels, length]), d.uniform([channels, 1, size])
    d.node(x, w, *optional, activation=d.maybe("silu", "none"), outputs=2)


@generates("MaxPool", "AveragePool", "LpPool", rounds=5)
def pool(d: Sketch) -> None:
    size, attributes = window(d)
    outputs = d.between(1, 2) if d.has("storage_order") else 1
    d.node(
        d.values([*d.sizes(2, may_be_empty=1), *size]),
        ceil_mode=d.flag(),
        count_include_pad=d.flag(),
        p=d.maybe(1, 2, 3),
        storage_order=d.flag() if outputs > 1 else None,
        outputs=outputs,
        **attributes,
    )


@generates("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool", rounds=2)
def global_pool(d: Sketch) -> None:
    d.node(d.values(d.sizes(d.between(3, 5), may_be_empty=1)), p=d.maybe(1, 2, 3))


@generates("MaxUnpool", without=["empty"], rounds=2)
def max_unpool(d: Sketch) -> None:
    shape = d.sizes(d.between(3, 4))
    rank = len(shape) - 2
    kernel, strides, pads = d.several(rank, 2, 3), d.several(rank, 2, 3), d.maybe([1] * rank + [0] * rank)
    full = [*shape[:2], *((np.array(shape[2:]) - 1) * strides + kernel - bool(pads)).tolist()]
    indices = np.reshape(d.shuffled(prod(full))[: prod(shape)], shape)
    d.node(d.values(shape), indices, d.maybe(full), kernel_shape=kernel, strides=strides, pads=pads)


@generates("Col2Im", rounds=3, without=["empty"], types=["float32", "float16", "float64"])
def col2im(d: Sketch) -> None:
    rank, (batch, channels) = d.between(2, 3), d.sizes(2)
    block, gaps, strides = (np.array(d.several(rank, 1, top)) for top in (3, 2, 2))
    pads, reach = d.several(2 * rank, 0, 1), (block - 1) * gaps + 1
    image = reach + d.several(rank, 0, 3)
    count = (image + pads[:rank] + pads[rank:] - reach) // strides + 1
    x = d.values([batch, channels * block.prod(), count.prod()])
    d.node(x, image, block, dilations=gaps.tolist(), strides=strides.tolist(), pads=pads)


@generates("Resize", "Upsample", rounds=12, without=["empty", "special", "extreme"])
def resize(d: Sketch) -> None:
    shape = [*d.sizes(2), *d.several(2, 1 if d.flavour == "scalar" else 2, 9)][d.pick(0, 0, 0, 2) :]
    numeric = d.dtype.kind not in "bO"
    mode = d.maybe("nearest", *["linear", "linear", *["cubic"] * 2 * (d.opset >= 11)] * numeric)
    factors = [d.pick(1, 1.5, 2, 2.25, 3, *[0.5, 0.625, 0.75] * (d.opset >= 11)) for _ in range(2)]
    factors = [
        max(factor, 1) if size == 1 else factor for size, factor in zip(shape[-2:], factors, strict=True)
    ]
    axes = d.maybe([d.signed(len(shape) - 2 + k, len(shape)) for k in (0, 1)]) if d.has("axes") else None
    scales = np.array(factors if axes else [1] * (len(shape) - 2) + factors, np.float32)
    if d.opset < 11:
        d.node(d.values(shape), scales=scales if d.opset > 7 else scales.tolist(), mode=mode)
        return
    transform = d.maybe(
        *("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"),
        *["half_pixel_symmetric"] * (d.opset >= 19),
    )
    absent, crops = np.zeros(0, np.float32) if d.opset < 13 else None, transform == "tf_crop_and_resize"
    corners = [[0] * (len(scales) - 2) + [d.pick(-0.25, 0, 0.25, 0.375) for _ in range(2)]]
    corners += [[1] * (len(scales) - 2) + [d.pick(0.625, 0.75, 1, 1.25) for _ in range(2)]]
    sizes = [*shape[:-2], *d.several(2, 1, 12)][-len(scales) :] if crops or d.chance() else None
    blends = mode in ("linear", "cubic")
    d.node(
        d.values(shape),
        np.array(corners, np.float32).ravel() if crops else absent,
        absent if sizes else scales,
        sizes,
        axes=axes,
        mode=mode,
        coordinate_transformation_mode=transform,
        extrapolation_value=d.maybe(5.0) if crops and numeric else None,
        keep_aspect_ratio_policy=d.maybe("not_larger", "not_smaller") if sizes and axes else None,
        nearest_mode=None if blends else d.maybe("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        cubic_coeff_a=d.maybe(-0.5) if mode == "cubic" else None,
        exclude_outside=d.pick(None, None, 1) if blends else None,
        antialias=d.pick(None, None, 1) if blends else None,
    )
    if sizes and d.opset < 13:  # onnx's shape inference rejects empty scales beside sizes that it cannot read
        d.fed = list(d.tensors)[:1]


@generates(
    "GridSample", rounds=5, without=["empty", "special", "extreme"], types=["float32", "float16", "float64"]
)
def grid_sample(d: Sketch) -> None:
    (batch, channels), rank = d.sizes(2), d.pick(2, 2, 3) if d.opset >= 20 else 2
    mode = d.maybe("nearest", "linear", *["cubic"] * (rank == 2))
    d.node(
        d.values([batch, channels, *d.several(rank, 1, 6)]),
        d.values([batch, *d.several(rank, 1, 4), rank], within=d.pick((-1, 1), (-2.5, 2.5))),
        mode=f"bi{mode}" if d.opset < 20 and mode in ("linear", "cubic") else mode,
        padding_mode=d.maybe("zeros", "border", "reflection"),
        align_corners=d.flag(),
    )


@generates("AffineGrid", rounds=2, without=["empty", "special", "extreme", "scalar"])
def affine_grid(d: Sketch) -> None:
    rank = d.between(2, 3)
    size = [extent + 1 for extent in d.sizes(rank + 2)]
    d.node(d.values([size[0], rank, rank + 1]), size, align_corners=d.flag())


@generates("RoiAlign", rounds=3, without=["special", "extreme"])
def roi_align(d: Sketch) -> None:
    (count, batch, channels), scale = d.sizes(3, may_be_empty=1), d.maybe(0.5, 0.25)
    boxes = np.concatenate([d.uniform([count, 2], 0.5, 3, "d"), d.uniform([count, 2], 3.5, 7, "d")], 1)
    d.node(
        d.values([batch, channels, 8, 9]),
        (boxes / (scale or 1)).astype(d.dtype),
        d.several(count, 0, batch - 1),
        spatial_scale=scale,
        output_height=d.maybe(2, 3),
        output_width=d.maybe(2, 4),
        sampling_ratio=d.maybe(0, 1, 2),
        coordinate_transformation_mode=d.maybe("half_pixel", "output_half_pixel"),
    )


@generates("NonMaxSuppression", rounds=4, without=["special", "extreme", "ties"])
def non_max_suppression(d: Sketch) -> None:
    count, batch, classes = d.sizes(3, may_be_empty=1)
    given = [[d.between(1, 9)], d.uniform([1], 0.05, 0.6), d.uniform([1], 0, 0.5)][: d.between(1, 3)]
    boxes, scores = d.uniform([batch, count, 4], 0.1, 4), d.uniform([batch, classes, count], 0, 1)
    d.node(boxes, scores, *given, center_point_box=d.flag())
