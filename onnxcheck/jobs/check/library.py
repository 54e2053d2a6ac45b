"""Offers the custom ops, RunOn among them, to a session that users make themselves."""

import onnxcheck.jobs.check.run_on  # noqa: F401 (defines RunOn)
from onnxcheck.custom_ops.library import library_path


def get_library_path() -> str:
    """Returns the path for `SessionOptions.register_custom_ops_library`. Call it after your own `@onnx_op`."""
    return library_path()
