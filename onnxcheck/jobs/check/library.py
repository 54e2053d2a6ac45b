"""The custom ops, for a stock InferenceSession."""

from collections.abc import Sequence

from onnxcheck.custom_ops.library import library_path
from onnxcheck.jobs.check import run_on
from onnxcheck.numerics.dtypes import Array


def get_library_path() -> str:
    """The path to give to `SessionOptions.register_custom_ops_library`, after any `@onnx_op` of your own."""
    run_on.default_handler = _serve
    return library_path()


def _serve(call: run_on.Call, arrays: Sequence[Array]) -> run_on.Result:
    from onnxcheck.jobs.check.user_session import serve  # imports onnx, which only instrumented models need

    return serve(call, arrays)
