import onnxcheck


def test_the_public_names_are_these_and_all_resolve():
    """Each is a promise: add with care, and never remove."""
    assert {name for name in onnxcheck.__all__ if callable(getattr(onnxcheck, name))} == {
        *("check", "compare", "conformance", "rewrite", "run", "list_backends", "load_report"),
        *("onnx_op", "NodeInfo", "get_library_path"),
        *("Backend", "Session", "Unsupported"),
        *("Report", "Finding", "InputError"),
    }
