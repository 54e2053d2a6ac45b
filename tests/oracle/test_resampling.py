import numpy as np
import pytest
from against_runtime import bounds, check, codes, label, node, normal

from onnxcheck.oracle.registry import NoOracle

f = np.float32
X, GRID = normal(1, 2, 7, 12), normal(1, 9, 8, 2)
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
MODES = [
    *({"nearest_mode": how} for how in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
BOXES = np.abs(normal(1, 30, 4)) + f([0, 0, 1, 1])

HEALTHY = [
    *(
        node("Resize", X, None, *target, coordinate_transformation_mode=transform, **mode)
        for target in ([f([1, 1, 2, 0.6])], [None, [1, 2, 3, 31]])
        for transform in TRANSFORMS
        for mode in MODES
    ),
    *(
        node("Resize", X, None, None, [3, 5], axes=[2, 3], mode=mode, antialias=1)
        for mode in ("linear", "cubic")
    ),
    node("Resize", X, None, None, [9, 9], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    node("Resize", X, f([0, 0, 0.1, 0.3, 1, 1, 0.8, 1.2]), None, [1, 2, 5, 6], mode="linear", **CROP),
    node("Resize", codes(1, 1, 5, 6), None, f([1, 1, 2, 1.5]), mode="linear"),
    node("Resize", normal(1, 1, 2, 900), None, None, [1, 1, 2, 1301], mode="linear"),
    node("Resize", X, f([1, 1, 2, 3]), opset=10),
    node("Upsample", X, scales=[1.0, 1.0, 2.0, 3.0], mode="linear", opset=7),
    *(
        node("GridSample", X, GRID, mode=mode, padding_mode=padding, align_corners=corners)
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
    ),
    node("GridSample", normal(2, 2, 3, 4, 5), normal(2, 3, 2, 4, 3)),
    node(
        "RoiAlign", X, f([[1, 2, 9.3, 6], [0, 0.4, 3, 3]]), [0, 0], output_height=2, output_width=3, opset=16
    ),
    node(
        "RoiAlign", X, f([[2, 4, 17, 11]]), [0], output_width=3, sampling_ratio=2, spatial_scale=0.5, opset=10
    ),
    node("NonMaxSuppression", BOXES, normal(1, 2, 30), [9], f([0.3]), f([-1])),
    node("NonMaxSuppression", BOXES, normal(1, 2, 30), [9], f([0.4]), center_point_box=1),
    node("DFT", normal(2, 64, 2)),
    node("DFT", normal(2, 50, 1), 32, onesided=1),
    node("DFT", normal(2, 12, 2), inverse=1),
    node("STFT", normal(1, 99, 1), 7, normal(16)),
    node("Det", normal(5, 4, 4)),
]


@pytest.mark.parametrize("case", HEALTHY, ids=label)
def test_the_runtime_is_accepted_and_a_fault_is_not(case):
    check(case)


def test_old_opsets_leave_the_nearest_cell_open_at_a_fractional_scale():
    with pytest.raises(NoOracle, match="which cell is nearest"):
        bounds(node("Resize", X, f([1, 1, 1.5, 3]), opset=10))


def test_a_tie_takes_either_cell_only_where_the_coordinate_rounds():
    (sure,) = bounds(node("Resize", f([0, 1, 2, 3]), None, None, [2]))
    assert sure.is_exact and sure.value.tolist() == [0, 2]
    (unsure,) = bounds(node("Resize", f([0, 1]), None, None, [3]))
    assert (unsure.lo.tolist(), unsure.hi.tolist()) == ([0, 0, 1], [0, 1, 1])
