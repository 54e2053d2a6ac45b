"""Nodes with equal settings give equal results in ONNX Runtime, and a cause names the setting that differs."""

import numpy as np
import pytest
from helpers import model, run_plain

import onnxcheck
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.graph.meaning import differences, op_of, settings_of

CONSTANTS = """float[4] twice = {1, 1, 2, 2}, float[0] none = {}, float low = {-0.5}, float high = {0.5},
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1}, int64[2] halves = {2, 2},
    int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 1}, float[1, 4] box = {0.5, 1, 2.5, 3}, int64 first = {1},
    float[1, 1, 2, 2] grid = {0.1, -0.3, 0.6, 0.2}, float[1, 4, 1, 1] w = {1, 2, 3, 4}, int64[2] two_by = {16, 2},
    int64[4] complex = {2, 4, 4, 2}"""
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 4, 4, 4), np.float32)}
ASYMMETRIC = 'coordinate_transformation_mode = "asymmetric"'
COMPLEX = "c = Reshape (x, complex)"


def at(opset, body):
    proto = model("(float[1, 4, 4, 4] x) => (float y)", body, constants=CONSTANTS, opsets=f'"": {opset}')
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


def last_node(proto):
    loaded = load(proto).model
    infer(loaded)
    return op_of(loaded.graph[-1]), settings_of(loaded.graph[-1], loaded.opset_imports)


@pytest.mark.parametrize(
    ("old", "was", "new", "now"),
    [
        (
            10,
            'y = Resize <mode = "linear"> (x, twice)',
            13,
            f'y = Resize <mode = "linear", {ASYMMETRIC}> (x, none, twice)',
        ),
        (
            7,
            "y = Upsample <scales = [1.0, 1.0, 2.0, 2.0]> (x)",
            19,
            f'y = Resize <nearest_mode = "floor", {ASYMMETRIC}> (x, , twice)',
        ),
        (9, "y = Upsample (x, twice)", 10, "y = Resize (x, twice)"),
        (10, "y = Clip <min = -0.5> (x)", 13, "y = Clip (x, low)"),
        (10, "y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 0.5> (x)", 18, "y = Pad (x, pads, high)"),
        (9, "y = Slice <starts = [0], ends = [2]> (x)", 13, "y = Slice (x, zero, two, zero, one)"),
        (11, "y = Squeeze <axes = [-4]> (x)", 13, "y = Squeeze (x, zero)"),
        (11, "y = Unsqueeze <axes = [4]> (x)", 13, "y = Unsqueeze (x, last)"),
        (
            11,
            "y, z = Split <axis = 1, split = [2, 2]> (x)",
            18,
            "y, z = Split <axis = 1, num_outputs = 2> (x)",
        ),
        (13, "y = ReduceMean <axes = [3]> (x)", 18, "y = ReduceMean (x, last)"),
        (11, "y = ReduceSum <axes = [3, 2, 1, 0]> (x)", 13, "y = ReduceSum (x)"),
        (9, "y, i = TopK <k = 2> (x)", 11, "y, i = TopK <axis = 3> (x, two)"),
        (10, "y = Dropout <ratio = 0.1> (x)", 13, "y = Dropout (x, high)"),
        (17, f"{COMPLEX} y = DFT (c)", 20, f"{COMPLEX} y = DFT (c, , first)"),
        (11, "y = Softmax <axis = 3> (x)", 13, "y = Softmax (x)"),
        (
            10,
            "y = RoiAlign (x, box, zero)",
            16,
            'y = RoiAlign <coordinate_transformation_mode = "output_half_pixel"> (x, box, zero)',
        ),
        (16, 'y = GridSample <mode = "bicubic"> (x, grid)', 20, 'y = GridSample <mode = "cubic"> (x, grid)'),
        (16, "y = GridSample (x, grid)", 20, "y = GridSample (x, grid)"),
        (
            9,
            "y = Conv (x, w)",
            22,
            "y = Conv <kernel_shape = [1, 1], strides = [1, 1], pads = [0, 0, 0, 0]> (x, w)",
        ),
        (
            7,
            "y = MaxPool <kernel_shape = [2, 2]> (x)",
            12,
            "y = MaxPool <kernel_shape = [2, 2], ceil_mode = 0> (x)",
        ),
        (13, "y = Transpose (x)", 13, "y = Transpose <perm = [3, 2, 1, 0]> (x)"),
    ],
)
def test_two_spellings_of_one_node(old, was, new, now):
    original, converted = at(old, was), at(new, now)
    np.testing.assert_allclose(run_plain(original, FEEDS)[0], run_plain(converted, FEEDS)[0], atol=1e-6)
    (op, before), (other_op, after) = last_node(original), last_node(converted)
    assert (op, list(differences(before, after))) == (other_op, [])


@pytest.mark.parametrize(
    ("old", "was", "new", "now", "cause"),
    [
        (
            10,
            'y = Resize <mode = "linear"> (x, twice)',
            13,
            'y = Resize <mode = "linear"> (x, none, twice)',
            "Resize's coordinate_transformation_mode is half_pixel (by opset 13), and was asymmetric (by opset 10)",
        ),
        (
            9,
            'y = Upsample <mode = "linear"> (x, twice)',
            13,
            'y = Resize <mode = "linear"> (x, , twice)',
            "Upsample's coordinate_transformation_mode is half_pixel (by opset 13), and was asymmetric (by opset 9)",
        ),
        (
            10,
            "y = Clip <min = -0.5, max = 0.5> (x)",
            13,
            "y = Clip (x, low)",
            "Clip's max is not set, and was 0.5",
        ),
        (
            13,
            "y = Clip (x, low, high)",
            13,
            "y = Clip (x, , high)",
            "Clip's constant min is not set, and was -0.5",
        ),
        (
            10,
            "y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 0.5> (x)",
            13,
            "y = Pad (x, pads)",
            "Pad's constant_value is 0 (by opset 13), and was 0.5",
        ),
        (
            9,
            "y = Slice <starts = [0], ends = [2], axes = [1]> (x)",
            13,
            "y = Slice (x, zero, two, two)",
            "Slice's axes is [2], and was [1]",
        ),
        (
            13,
            "y = ReduceMean <axes = [3]> (x)",
            18,
            "y = ReduceMean (x)",
            "ReduceMean's axes is all (by opset 18), and was [3]",
        ),
        (
            17,
            f"{COMPLEX} y = DFT (c)",
            20,
            f"{COMPLEX} y = DFT (c)",
            "DFT's axis is 2 (by opset 20), and was 1 (by opset 17)",
        ),
        (
            11,
            "y = Softmax (x)",
            13,
            "y = Softmax (x)",
            "Softmax's axis is 3 (by opset 13), and was 1 and all later ones together (by opset 11)",
        ),
        (
            11,
            "y = Softmax <axis = 2> (x)",
            13,
            "y = Softmax <axis = 2> (x)",
            "Softmax's axis is 2, and was 2 and all later ones together (by opset 11)",
        ),
        (
            10,
            "y = RoiAlign (x, box, zero)",
            16,
            "y = RoiAlign (x, box, zero)",
            "RoiAlign's coordinate_transformation_mode is half_pixel (by opset 16), "
            "and was output_half_pixel (by opset 10)",
        ),
        (
            16,
            'y = GridSample <mode = "bicubic"> (x, grid)',
            20,
            "y = GridSample (x, grid)",
            "GridSample's mode is linear (by opset 20), and was cubic",
        ),
    ],
)
def test_a_cause_names_the_setting_that_changed(old, was, new, now, cause):
    [finding] = onnxcheck.compare(at(old, was), at(new, now), FEEDS).findings
    assert (finding.nodes, finding.cause) == (["y"], cause)


def test_the_scales_of_a_group_normalization_go_by_channel_from_opset_21():
    def settings(opset, scale):
        constants = f"float[{len(scale)}] s = {{{str(scale)[1:-1]}}}"
        signature, body = (
            "(float[1, 4, 2] x) => (float[1, 4, 2] y)",
            "y = GroupNormalization <num_groups = 2> (x, s, s)",
        )
        return last_node(model(signature, body, constants=constants, opsets=f'"": {opset}'))[1]

    assert not list(differences(settings(18, [1, 2]), settings(21, [1, 1, 2, 2])))
    assert [x.name for x in differences(settings(18, [1, 2]), settings(21, [1, 2]))] == ["scale", "bias"]
