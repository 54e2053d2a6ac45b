"""The short way for a weight that was only packed says what the evaluation of both functions says."""

import numpy as np
import pytest
from helpers import model
from onnx import numpy_helper

import onnxcheck
from onnxcheck.judge.sites import function

SIZE = 64
RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(SIZE, SIZE)).astype(np.float32)
PRODUCT = f"(float[{SIZE}, {SIZE}] x) => (float[{SIZE}, {SIZE}] y)"
LOOKUP = f"(int64[{SIZE}] x) => (float[{SIZE}, {SIZE}] y)"
DYNAMIC = """
    held, step, offset = DynamicQuantizeLinear (x)
    sums = MatMulInteger (held, codes, offset, zero)
    wide = Cast <to = 1> (sums)
    steps = Mul (step, scale)
    y = Mul (wide, steps)
"""
TABLE = """
    rows = Gather (codes, x)
    y = DequantizeLinear (rows, scale, zero)
"""
FORMS = {
    DYNAMIC: (PRODUCT, "y = MatMul (x, weight)", RNG.normal(size=(SIZE, SIZE)).astype(np.float32)),
    TABLE: (LOOKUP, "y = Gather (weight, x)", RNG.permutation(SIZE)),
}


def quantized(axis=None, share=1.0):
    """Unsigned codes, which saturate on no CPU, for this share of the weight's range."""
    scale = np.asarray(share * np.abs(WEIGHT).max(axis) / 127, np.float32)
    codes = (np.rint(WEIGHT / scale).clip(-127, 127) + 128).astype(np.uint8)
    return {"codes": codes, "scale": scale, "zero": np.full(scale.shape, 128, np.uint8)}


def changed(constants, **changes):
    return constants | {name: np.asarray(change(constants[name])) for name, change in changes.items()}


def with_constants(proto, constants):
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    return proto


@pytest.fixture
def both_ways(monkeypatch):
    """Returns whether the short way was taken, and the verdict, which must be that of the long way."""
    is_only_packed = function.is_only_packed

    def compare(form, constants, edit=("", "")):
        (signature, body, x), answers = FORMS[form], []
        original = with_constants(model(signature, body), {"weight": WEIGHT})
        converted = with_constants(model(signature, form.replace(*edit)), constants)

        def recorded(*arguments):
            answers.append(is_only_packed(*arguments))
            return answers[-1]

        reports = []
        for way in (recorded, lambda *_: False):
            monkeypatch.setattr(function, "is_only_packed", way)
            reports.append(onnxcheck.compare(original, converted, {"x": x}))
        short, long = ((each.verdict, each.findings, each.notes) for each in reports)
        assert short == long
        return any(answers), reports[0].verdict

    return compare


@pytest.mark.parametrize(
    ("form", "constants"),
    [
        (DYNAMIC, quantized()),
        (DYNAMIC, quantized(axis=0)),
        (DYNAMIC, quantized(share=0.7)),
        (TABLE, quantized()),
    ],
    ids=["product", "by channel", "clipped", "table"],
)
def test_a_sound_weight_takes_the_short_way(both_ways, form, constants):
    assert both_ways(form, constants) == (True, "pass")


@pytest.mark.parametrize("form", FORMS, ids=["product", "table"])
@pytest.mark.parametrize(
    "constants",
    [
        changed(quantized(), scale=lambda x: x * np.float32(1.02)),
        changed(quantized(), zero=lambda x: x + np.uint8(1)),
        changed(quantized(), codes=np.transpose),
        quantized(share=0.1),
        quantized(share=1e4),
    ],
    ids=["scale", "zero point", "transposed", "clipped", "all zero"],
)
def test_a_wrong_weight_does_not(both_ways, form, constants):
    assert both_ways(form, constants) == (False, "fail")


@pytest.mark.parametrize(
    ("form", "constants", "edit"),
    [
        (DYNAMIC, quantized(), ("codes, offset,", "codes, ,")),
        (DYNAMIC, quantized(), ("Mul (step, scale)", "Mul (wide, scale)")),
        (DYNAMIC, changed(quantized(axis=0), scale=lambda x: x[:, None]), ("", "")),
        (TABLE, quantized(), ("Gather", "Gather <axis = 1>")),
    ],
    ids=["no zero point of the input", "no scale of the input", "scales along the rows", "another axis"],
)
def test_nor_does_a_sound_weight_that_is_used_wrongly(both_ways, form, constants, edit):
    assert both_ways(form, constants, edit) == (False, "fail")
