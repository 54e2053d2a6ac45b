import numpy as np
import pytest
from helpers import model

import onnxcheck
from onnxcheck.jobs.check.accumulation import sketch

CHAIN = model("(float[64,64] x) => (float[64,64] y)", "a = Neg (x) b = Abs (a) c = Mul (b, b) y = Sqrt (c)")


def errors(candidate, field, **options):
    report = onnxcheck.check(CHAIN, candidate=candidate, regions="node", **options)
    return [getattr(node, field) for node in report.nodes]


def test_an_error_is_local_to_one_node_and_accumulates_after_it():
    report = onnxcheck.check(
        CHAIN, candidate="faulty:op=Abs,size=1e-3", regions="node", accumulated_errors=True
    )
    assert [node.local_error for node in report.nodes] == pytest.approx([0, 1e-3, 0, 0], rel=0.01)
    assert [node.accumulated_error for node in report.nodes] == pytest.approx([0, 1e-3, 2e-3, 1e-3], rel=0.01)


def test_accumulated_errors_are_measured_only_on_request():
    assert errors("cpu", "accumulated_error") == [None] * 4


def test_a_nan_does_not_pass_for_a_small_error():
    assert errors("faulty:op=Abs,fault=nan", "accumulated_error", accumulated_errors=True) == [
        0,
        None,
        None,
        None,
    ]


@pytest.mark.parametrize("where", [np.s_[:], np.s_[7], np.s_[:, 3], np.s_[5, 5]])
def test_a_sketch_keeps_the_distance_wherever_the_error_lies(where):
    right = np.random.default_rng(0).standard_normal((509, 512))
    got = right.copy()
    got[where] += 0.01
    # Three standard errors.
    assert np.linalg.norm(sketch(got) - sketch(right)) == pytest.approx(np.linalg.norm(got - right), rel=0.1)
