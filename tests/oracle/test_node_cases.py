"""The oracle's bounds hold the expected outputs of onnx's own node cases."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnxcheck.graph.region import Region
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import NoOracle, evaluate

# Their expected outputs are literals with four decimals.
ROUNDED_IN_ONNX = [
    "test_averagepool_2d_ceil_last_window_starts_on_pad",
    "test_gridsample_bicubic",
    "test_roialign_aligned_false",
    "test_roialign_aligned_true",
]


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def holds(bound, expected):
    if isinstance(expected, list):
        return len(bound) == len(expected) and all(map(holds, bound, expected))
    if expected is None:
        return bound is None
    same_type = bound.dtype == expected.dtype or expected.dtype.kind in "OU"
    return same_type and bound.shape == expected.shape and bound.contains(expected).all()


def outcome(case):
    model = ir.from_proto(case.model)
    inputs, expected = case.data_sets[0]
    feed = {value.name: plain(given) for value, given in zip(model.graph.inputs, inputs, strict=False)}
    try:
        bounds = evaluate(Region.whole(model), feed, Arithmetic())
    except NoOracle as error:
        return "broken" if "failed in the oracle" in str(error) else "declined"
    if case.name in ROUNDED_IN_ONNX:
        bounds = [bound.widened(1e-4) for bound in bounds]
    return "held" if holds(bounds, plain(list(expected))) else "differs"


@pytest.fixture(scope="module")
def outcomes():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = defaultdict(list)
    for case in cases:
        if "_expanded" not in case.name:  # the oracle expands functions by itself
            found[outcome(case)].append(case)
    return found


def test_expected_outputs_lie_within_the_bounds(outcomes):
    assert [case.name for case in outcomes["differs"]] == []


def test_no_kernel_fails(outcomes):
    assert [case.name for case in outcomes["broken"]] == []


def test_nearly_all_cases_are_judged(outcomes):
    assert len({case.model.graph.node[0].op_type for case in outcomes["held"]}) >= 170
    assert len(outcomes["declined"]) < len(outcomes["held"]) / 10
