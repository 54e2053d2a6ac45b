import numpy as np
import onnx_ir as ir
import pytest

from onnxcheck.graph.region import Region
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values, supports


def region(text, opset=18):
    return Region.whole(ir.from_onnx_text(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {text}'))


def test_results_are_rounded_to_their_types_only_at_the_end():
    chain = region("g (float[1] x, float[1] y) => (float[1] z) { s = Add(x, y) z = Sub(s, x) }")
    (z,) = right_values(chain, {"x": np.float32([1e8]), "y": np.float32([1])})
    assert z.dtype == np.float32 and z == 1


def test_an_unknown_op_or_attribute_has_no_oracle():
    for node in ("my.Neg(x)", "Neg <fast = 1> (x)"):
        unknown = region(f"g (float[1] x) => (float[1] y) {{ y = {node} }}")
        assert not supports(unknown.nodes[0], unknown.opsets)
        with pytest.raises(NoOracle):
            right_values(unknown, {"x": np.float32([1])})


def test_a_kernel_that_fails_has_no_oracle():
    with pytest.raises(NoOracle, match="Neg failed"):
        right_values(
            region("g (string[1] x) => (string[1] y) { y = Neg(x) }"), {"x": np.array(["a"], object)}
        )


def test_inputs_that_the_spec_rejects_are_invalid():
    add = region("g (float[N] x, float[M] y) => (float[N] z) { z = Add(x, y) }")
    with pytest.raises(InvalidInputs, match="broadcast"):
        right_values(add, {"x": np.ones(2, "f"), "y": np.ones(3, "f")})
