import subprocess
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import pytest
from custom_op_support import assert_same, call, session

from onnxcheck.custom_ops.registry import NodeInfo, onnx_op
from onnxcheck.numerics import dtypes

ONE = np.ones(1, np.float32)


def run_kernel(kernel, inputs=(ONE,), output_types=(np.float32,), **attributes):
    onnx_op("Kernel", "test.ops")(kernel)
    return call("Kernel", inputs, output_types, "test.ops", **attributes)


def test_any_mix_of_types_and_ranks_crosses_both_ways():
    strings = np.array([["é\0x", ""], ["long" * 99, "b"]], object)
    inputs = [np.float16([[1, 2]]), np.array(True), np.zeros((0, 3), np.int8), np.uint64([2**63]), strings]
    outputs = run_kernel(lambda *xs: xs, inputs, [x.dtype for x in inputs])
    for got, right in zip(outputs, inputs, strict=True):
        np.testing.assert_array_equal(got, right, strict=True)


@pytest.mark.parametrize("name", ["bfloat16", "float8e4m3fn", "float8e5m2", "int4", "uint4"])
def test_narrow_types_arrive_as_ml_dtypes(name):
    code, seen = onnx.TensorProto.DataType.Value(name.upper()), []
    onnx_op("Flip", "test.ops")(lambda x: seen.append(x.dtype) or x[::-1])
    model = f"""g (float[3] x) => (float[3] y) <{name}[3] b> {{
        a = Cast <to = {code}> (x)
        b = test.ops.Flip(a)
        y = Cast <to = 1> (b)
    }}"""
    assert session(model).run(None, {"x": np.float32([1, 2, 6])})[0].tolist() == [6, 2, 1]
    assert seen == [dtypes.from_onnx(code)]


def test_inputs_are_read_only_views():
    x = np.arange(9, dtype=np.float32)

    def kernel(view):
        return np.array([view.ctypes.data == x.ctypes.data, view.flags.writeable])

    assert run_kernel(kernel, [x], [bool])[0].tolist() == [True, False]


def test_no_inputs_and_omitted_inputs():
    assert run_kernel(lambda *xs: np.float32(len(xs)), [])[0] == 0
    given = run_kernel(
        lambda a, b=None, c=None, d=None: np.array([v is not None for v in (a, b, c, d)]),
        [ONE, None, ONE],
        [bool],
    )
    assert given[0].tolist() == [True, False, True, False]


def test_an_omitted_output_is_dropped():
    onnx_op("Three", "test.ops")(lambda x: (x, x + 1, x + 2))
    model = "g (float[1] x) => (float[1] a, float[1] c) { a, , c = test.ops.Three(x) }"
    assert session(model).run(None, {"x": ONE}) == [1, 3]


def test_attributes_arrive_typed():
    seen = {}

    def kernel(
        x, *, i: int, f: float, whole: float, flag: bool, text: str, ints: list[int], floats: Sequence[float],
        texts: list[str], choice: Literal["a", "b"] = "a", absent: int | None = None, node: NodeInfo,
    ):  # fmt: skip
        seen.update({name: value for name, value in locals().items() if name not in ("x", "seen")})
        return x

    given = {"i": -(2**40), "f": 0.5, "whole": 2, "flag": 1, "text": "é" * 100_000}
    given |= {"ints": [1, 2], "floats": [0.25], "texts": ["a", ""]}
    run_kernel(kernel, **given)
    assert seen == given | {"choice": "a", "absent": None, "node": NodeInfo("node", (np.float32,))}
    assert (type(seen["whole"]), type(seen["flag"])) == (float, bool)


@pytest.mark.parametrize("attributes", [{}, {"size": "big"}, {"size": 1.5}, {"size": [1]}, {"size": ["a"]}])
def test_a_bad_attribute_is_named(attributes):
    def kernel(x, *, size: int):
        return x

    with pytest.raises(Exception, match="`size`"):
        run_kernel(kernel, **attributes)


def test_a_tensor_attribute_can_fill_a_list():
    def kernel(x, *, sizes: list[int]):
        return np.float32(sizes)

    assert run_kernel(kernel, sizes=onnx.numpy_helper.from_array(np.arange(3)))[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_exception_is_a_runtime_error_with_its_message(error):
    def kernel(x):
        raise error("no good \udcff")

    with pytest.raises(Exception, match=f"{error.__name__}: no good") as caught:
        run_kernel(kernel)
    assert "onnxruntime" in caught.type.__module__


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.ones(1, np.int32), "returned int32 for output 0, declared float32"),
        (np.ones(1, ">f4"), "returned >f4"),
        ((ONE, ONE), "returned 2 outputs, but the node has 1"),
        (None, "NoneType"),
    ],
)
def test_a_result_unlike_the_declared_one_is_an_error(result, message):
    with pytest.raises(Exception, match=message):
        run_kernel(lambda x: result)


def test_float16_stays_float16_between_nodes_that_the_runtime_widens():
    seen = []
    onnx_op("Half", "test.ops")(lambda x: seen.append(x.dtype) or np.float16([0.5]))
    model = (
        "g (float16[1] x) => (float16[1] y) <float16[1] b> { a = Sin(x)\n b = test.ops.Half(a)\n y = Sin(b) }"
    )
    assert_same(session(model).run(None, {"x": np.float16([1])})[0], np.sin(np.float16([0.5])))
    assert seen == [np.float16]


def test_neither_ctrl_c_nor_a_session_that_outlives_python_crashes():
    script = """
        import ctypes, signal, threading
        import numpy as np
        from custom_op_support import session
        from onnxcheck.custom_ops.registry import onnx_op

        onnx_op("Same", "test.ops")(lambda x: x)
        running = session('''g (float[300, 300] x) => (float[300, 300] y) <float[300, 300] b> {
            a = MatMul(x, x)
            b = test.ops.Same(a)
            y = MatMul(b, b) }''')
        leaked = session("g (float x) => (float y) { y = test.ops.Same(x) }")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
        for _ in range(20):
            try:
                threading.Timer(0.005, signal.raise_signal, [signal.SIGINT]).start()
                while True:
                    running.run(None, {"x": np.ones((300, 300), np.float32)})
            except BaseException as error:
                assert "KeyboardInterrupt" in repr(error)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
