"""Runs custom ops in a stock ONNX Runtime session, and reads the vectors of the original systems."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxcheck

VECTORS = Path(__file__).parent / "data" / "vectors"
HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnxcheck": 1, "test.ops": 7]>'


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(onnxcheck.get_library_path())
    model = onnx.parser.parse_model(HEADER + model) if isinstance(model, str) else model
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def call(op_type, inputs, output_types, domain="ai.onnxcheck", **attributes):
    """Runs one node. An input of None is omitted."""

    def declare(name, dtype):
        return onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
        )

    names = ["" if x is None else f"x{k}" for k, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    outputs = [declare(f"y{k}", dtype) for k, dtype in enumerate(output_types)]
    node = onnx.helper.make_node(
        op_type, names, [y.name for y in outputs], "node", domain=domain, **attributes
    )
    model = onnx.parser.parse_model(HEADER + "g () => () {}")
    model.graph.CopyFrom(
        onnx.helper.make_graph([node], "g", [declare(k, x.dtype) for k, x in feeds.items()], outputs)
    )
    return session(model).run(None, feeds)


def vectors(folder, *kinds):
    """Parametrises a test with `case` and `arrays`."""
    entries = json.loads((VECTORS / folder / "cases.json").read_text())
    return pytest.mark.parametrize(
        ("case", "arrays"),
        [
            pytest.param(
                {"name": entry["name"], **entry["attributes"]},
                dict(np.load(VECTORS / folder / f"{entry['name']}.npz")),
                id=entry["name"],
            )
            for entry in entries
            if entry["attributes"]["kind"] in kinds
        ],
    )


def assert_same(got, right):
    assert (got.dtype, got.shape) == (right.dtype, right.shape)
    assert got.tobytes() == right.tobytes()
