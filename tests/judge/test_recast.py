"""The short way for a node that was only given narrower floats says what the evaluation of both functions says."""

import numpy as np
import pytest
from helpers import model
from onnx import numpy_helper

import onnxcheck
from onnxcheck.judge.sites import function

RNG = np.random.default_rng(0)
WEIGHT, X, Z = RNG.normal(size=(3, 32, 32)).astype(np.float32)
SIGNATURE = "(float[32, 32] x, float[32, 32] z) => (float[32, 32] y)"
NARROW = "a = Cast <to = 10> (x) b = Cast <to = 10> (z) h = {} y = Cast <to = 1> (h)"


@pytest.fixture
def both_ways(monkeypatch):
    """Returns whether the short way was taken, and the verdict, which must be that of the long way."""
    is_only_recast = function.is_only_recast

    def compare(node="Gemm (a, w, b)", right=WEIGHT, held=None):
        original, converted = model(SIGNATURE, "y = Gemm (x, w, z)"), model(SIGNATURE, NARROW.format(node))
        original.graph.initializer.append(numpy_helper.from_array(right, "w"))
        converted.graph.initializer.append(
            numpy_helper.from_array((right if held is None else held).astype("f2"), "w")
        )
        answers, reports = [], []

        def recorded(alignment, site):
            answers.append(is_only_recast(alignment, site))
            return answers[-1]

        for way in (recorded, lambda *_: False):
            monkeypatch.setattr(function, "is_only_recast", way)
            reports.append(onnxcheck.compare(original, converted, {"x": X, "z": Z}))
        short, long = ((each.verdict, each.findings, each.notes) for each in reports)
        assert short == long
        return any(answers), reports[0].verdict

    return compare


def test_a_node_between_casts_with_a_rounded_weight_is_recognised(both_ways):
    assert both_ways() == (True, "pass")


@pytest.mark.parametrize(
    "node",
    ["Gemm (b, w, a)", "Gemm (w, a, b)", "Gemm (a, w)", "Gemm <alpha = 1.001> (a, w, b)", "MatMul (a, w)"],
)
def test_another_node_is_not(node, both_ways):
    assert both_ways(node) == (False, "fail")


@pytest.mark.parametrize("held", [WEIGHT * 1.003, WEIGHT.T, np.where(np.eye(32), 0, WEIGHT)])
def test_another_weight_is_not(held, both_ways):
    assert both_ways(held=held) == (False, "fail")


def test_a_weight_that_its_type_cannot_hold_is_not(both_ways):
    huge = np.where(np.eye(32), 1e6, WEIGHT).astype("f")
    assert not both_ways(right=huge, held=huge.clip(max=1e4))[0]
    assert not both_ways(right=WEIGHT * np.float32(1e-7))[0]
