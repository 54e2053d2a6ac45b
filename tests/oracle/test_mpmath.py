"""The oracle's values and bounds against arithmetic of 50 digits."""

import mpmath as mp
import numpy as np
import onnx_ir as ir
import pytest

from onnxcheck.graph.region import Region
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import evaluate
from onnxcheck.oracle.registry import find

ANY, POSITIVE, UNIT = (-20, 20), (1e-3, 50), (-0.99, 0.99)
FUNCTIONS = {
    "Exp": (mp.exp, ANY),
    "Expm1": (mp.expm1, ANY),
    "Log": (mp.log, POSITIVE),
    "Log1p": (mp.log1p, UNIT),
    "Sqrt": (mp.sqrt, POSITIVE),
    "Reciprocal": (lambda x: 1 / x, ANY),
    "Erf": (mp.erf, (-4, 4)),
    "Sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), ANY),
    "Tanh": (mp.tanh, ANY),
    "Sin": (mp.sin, ANY),
    "Cos": (mp.cos, ANY),
    "Tan": (mp.tan, ANY),
    "Asin": (mp.asin, UNIT),
    "Acos": (mp.acos, UNIT),
    "Atan": (mp.atan, ANY),
    "Sinh": (mp.sinh, ANY),
    "Cosh": (mp.cosh, ANY),
    "Asinh": (mp.asinh, ANY),
    "Acosh": (mp.acosh, (1.1, 50)),
    "Atanh": (mp.atanh, UNIT),
    "Abs": (abs, UNIT),
    "Softplus": (lambda x: mp.log1p(mp.exp(x)), ANY),
    "Softsign": (lambda x: x / (1 + abs(x)), ANY),
    "Elu": (lambda x: x if x > 0 else mp.expm1(x), UNIT),
    "Celu": (lambda x: x if x > 0 else mp.expm1(x), UNIT),
    "Gelu": (lambda x: x * mp.ncdf(x), (-4, 4)),
    "Swish": (lambda x: x / (1 + mp.exp(-x)), ANY),
    "HardSwish": (lambda x: x * min(max(x / 6 + 0.5, 0), 1), (-4, 4)),
    "Mish": (lambda x: x * mp.tanh(mp.log1p(mp.exp(x))), ANY),
}


def mean(row):
    return mp.fsum(row) / len(row)


def layer_norm(row):
    deviations = [x - mean(row) for x in row]
    return [d / mp.sqrt(mean([d * d for d in deviations]) + float(np.float32(1e-5))) for d in deviations]


ROWS = {
    "Softmax(x)": lambda row: [mp.exp(x) / mp.fsum(map(mp.exp, row)) for x in row],
    "LogSoftmax(x)": lambda row: [x - mp.log(mp.fsum(map(mp.exp, row))) for x in row],
    "ReduceLogSumExp(x)": lambda row: [mp.log(mp.fsum(map(mp.exp, row)))],
    "ReduceMean(x)": lambda row: [mean(row)],
    "ReduceProd(x)": lambda row: [mp.fprod(row)],
    "ReduceL2(x)": lambda row: [mp.norm(row)],
    "LpNormalization(x)": lambda row: [x / mp.norm(row) for x in row],
    "LayerNormalization(x, ones)": layer_norm,
    "MatMul(x, x)": lambda row: [mp.fdot(row, row)],
    'Einsum <equation = "i,i,i->"> (x, x, x)': lambda row: [mp.fsum(x**3 for x in row)],
}


@pytest.fixture(autouse=True)
def digits():
    with mp.workdps(50):
        yield


def bounded(call, x):
    text = f'<ir_version: 10, opset_import: ["": 29]> g (float[N] x, float[N] ones) => (y) {{ y = {call} }}'
    region = Region.whole(ir.from_onnx_text(text))
    return evaluate(region, {"x": x, "ones": np.ones_like(x)}, Arithmetic())[0]


def assert_right_and_tight(result, truth):
    truth = np.array([float(each) for each in truth]).reshape(result.shape)
    np.testing.assert_allclose(result.value, truth, rtol=1e-11, atol=1e-15)
    assert result.contains(truth.astype(np.float32)).all()
    assert np.median(result.radius / (np.abs(truth) + 1)) < 2e-5


@pytest.mark.parametrize("op", FUNCTIONS)
def test_elementwise_values(op):
    function, domain = FUNCTIONS[op]
    x = np.random.default_rng(0).uniform(*domain, 64).astype(np.float32)
    assert_right_and_tight(bounded(f"{op}(x)", x), [function(mp.mpf(each)) for each in x.tolist()])


@pytest.mark.parametrize("call", ROWS)
def test_values_along_a_row(call):
    x = np.random.default_rng(0).normal(0.5, 2, 24).astype(np.float32)
    assert_right_and_tight(bounded(call, x), ROWS[call](list(map(mp.mpf, x.tolist()))))


@pytest.mark.parametrize("op", [op for op in FUNCTIONS if find("", op, 29)])
def test_a_bound_holds_for_every_input_within_the_input_bound(op):
    function, domain = FUNCTIONS[op]
    rng = np.random.default_rng(1)
    x, radius = rng.uniform(*domain, 64), (domain[1] - domain[0]) / 10
    wide = Interval.between(
        x, np.maximum(x - radius, domain[0]), np.minimum(x + radius, domain[1]), np.float32
    )
    with Arithmetic().assumed():
        result = find("", op, 29).function(wide)
    for inside in (wide.lo, wide.hi, *rng.uniform(wide.lo, wide.hi, (4, 64))):
        assert result.contains(np.array([float(function(mp.mpf(each))) for each in inside])).all()
