import importlib.util

import numpy as np
import pytest

from onnxcheck.custom_ops.reorder_check import Problem
from onnxcheck.jobs import reorder
from onnxcheck.jobs.reorder import check_reorders, stock_problems

F32, S8 = np.dtype("float32"), np.dtype("int8")
WEIGHTS = Problem((19, 5, 2, 3), "OIhw8i8o", F32, "OIhw4i16o4i", S8, 0.5, scale_mask=1)


@pytest.mark.parametrize("backend", ["cpu", "openvino-runtime:precision=f32"])
def test_real_backends_pass(backend):
    if "openvino" in backend and not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    problems = [WEIGHTS, WEIGHTS._replace(rounding="down"), *(p for p in stock_problems() if p.scale == 1)]
    assert {outcome.state for outcome in check_reorders(problems, backend).values()} == {"PASSED"}


def test_a_tensor_too_small_for_the_stimulus_is_mistrusted():
    [outcome] = check_reorders([Problem((2,), "x", F32, "x", S8)]).values()
    assert outcome.state == "MISTRUSTED"


def test_a_backend_that_floors_for_round_fails(monkeypatch):
    build = reorder.standard_reorder
    monkeypatch.setattr(
        reorder, "standard_reorder", lambda p, scales: build(p._replace(rounding="down"), scales)
    )
    [outcome] = check_reorders([WEIGHTS]).values()
    assert outcome.state == "FAILED"
    assert int(outcome.mismatches.worst.right) - int(outcome.mismatches.worst.got) == 1
