import numpy as np
import pytest
from against_runtime import bounds, check, codes, label, node, normal, run

X = normal(2, 3, 9, 10)
WINDOWS = [
    {"kernel_shape": [3, 2]},
    {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [3, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [3, 2], "dilations": [2, 3], "pads": [1, 1, 0, 1]},
    {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_LOWER"},
]
OPS = [
    ("MaxPool", {}),
    ("MaxPool", {"outputs": 2}),
    ("MaxPool", {"outputs": 2, "storage_order": 1}),
    ("AveragePool", {}),
    ("AveragePool", {"count_include_pad": 1}),
    ("LpPool", {"p": 3}),
]
HEALTHY = [
    *(node(op, X, **options, **windows) for op, options in OPS for windows in WINDOWS),
    *(node(op, X) for op in ("GlobalMaxPool", "GlobalAveragePool")),
    node("GlobalLpPool", X, opset=18),
    node("MaxPool", codes(1, 2, 20, dtype="i1", high=2), kernel_shape=[3], pads=[1, 1], outputs=2),
    node("AveragePool", normal(1, 2, 4, 5, 6), kernel_shape=[2, 3, 2]),
    node("MaxUnpool", normal(1, 1, 2, 2), [[[[0, 7], [9, 14]]]], kernel_shape=[2, 2], strides=[2, 2]),
    node("Col2Im", normal(2, 12, 15), [5, 6], [2, 3], strides=[1, 2], pads=[1, 0, 0, 1]),
]


@pytest.mark.parametrize("case", HEALTHY, ids=label)
def test_the_runtime_is_accepted_and_a_fault_is_not(case):
    check(case)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_window_that_is_off_by_one_is_rejected(op):
    (y,) = bounds(node(op, X, kernel_shape=[2, 2], pads=[0, 0, 0, 1]))
    assert not y.contains(run(node(op, X, kernel_shape=[2, 2], pads=[0, 1, 0, 0]))[0]).all()


def test_any_of_equal_maxima_may_be_selected():
    _, index = bounds(node("MaxPool", np.float32([[[0, 5, 5, 1]]]), kernel_shape=[4], outputs=2))
    assert (index.lo.item(), index.hi.item()) == (1, 2)
