import subprocess
import sys

import numpy as np
import pytest

from onnxcheck.custom_ops.registry import DOMAIN, NodeInfo, lookup, onnx_op
from onnxcheck.errors import InputError

X = np.float32([1, 2])


@onnx_op(domain="test.ops")
def Scale(x: "NotImportedHere", bias=None, *, factor: "float", mode: str = "plain"):  # noqa: F821
    return x * factor if bias is None else x * factor + bias


def test_the_function_is_unchanged_and_its_op_runs_directly():
    op = lookup("test.ops", "Scale")
    assert op.kernel is Scale
    assert op.run([X], {"factor": np.float32(2), "mode": b"other"})[0].tolist() == [2, 4]
    assert op.run([X, X], {"factor": 1})[0].tolist() == [2, 4]
    assert lookup("test.ops", "Missing") is None


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([X], {}, "`factor`"),
        ([X], {"factor": 1, "facter": 2}, "`facter`"),
        ([None], {"factor": 1}, "`x` is missing"),
        ([X, X, X], {"factor": 1}, "takes 2 inputs"),
    ],
)
def test_a_bad_call_names_the_argument(inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        lookup("test.ops", "Scale").run(inputs, attributes)


def test_output_types():
    f16, i8 = np.dtype("f2"), np.dtype("i1")
    assert lookup("test.ops", "Scale").output_types([f16], {"factor": 1}, 2) == [f16, f16]
    assert lookup(DOMAIN, "ParallelCheck").output_types([f16, i8, f16, i8], {}, 2) == [f16, i8]
    attributes = {"dims": [1], "src_layout": "x", "dst_layout": "x"}
    assert lookup(DOMAIN, "Reorder").output_types([f16], attributes | {"to": 3}, 1) == [i8]
    with pytest.raises(InputError, match="the node has 2"):
        lookup(DOMAIN, "RangeEncode").output_types([None, None], {"precision": 1}, 2)
    with pytest.raises(InputError, match="`x` is missing"):
        lookup(DOMAIN, "Reorder").output_types([], attributes, 1)


def test_a_direct_run_is_held_to_the_stated_types():
    @onnx_op("Named", "test.ops", outputs=[np.int64])
    def named(x, *, node: NodeInfo):
        return np.array(len(node.name), x.dtype)

    assert lookup("test.ops", "Named").run([np.int64(0)], {}, node_name="abc") == [3]
    with pytest.raises(InputError, match="declared int64"):
        lookup("test.ops", "Named").run([X], {})


def test_an_attribute_needs_an_annotation():
    with pytest.raises(TypeError, match="`factor`"):
        onnx_op("Bad", "test.ops")(lambda x, *, factor: x)


def test_the_built_in_ops_import_nothing_heavy():
    script = (
        "import sys; from onnxcheck.custom_ops.registry import registered; assert len(registered()) == 6;"
        "assert not {'onnx', 'onnxruntime', 'numba', 'scipy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_kernel_with_a_built_in_name_stays_when_the_built_in_ops_load():
    script = (
        "from onnxcheck.custom_ops.registry import DOMAIN, lookup, onnx_op, registered;"
        "mine = onnx_op('Reorder')(lambda x: x); registered(); assert lookup(DOMAIN, 'Reorder').kernel is mine"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
