"""Exits non-zero while the fault is there. With --workaround, applies the workaround first.

Written by onnxcheck (reproducer format 1), which it does not need.
"""

import faulthandler
import os
import sys
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import numpy as np
import onnx
from onnx import numpy_helper

BACKEND = 'cpu'
OPTIONS = {}
WORKAROUND = {'disable': 'LayerNormFusionL1'}
LIBRARIES = []
TIMEOUT = 65.0
# The worst element: its output, its index, and an error well above rounding but below the fault's.
WORST = (0, (0, 2), 1.1781161427497864)
HERE = Path(__file__).parent


def run(path, feeds, options):
    import ctypes
    import importlib

    import onnxruntime as ort

    settings = ort.SessionOptions()
    level = {"none": "DISABLE_ALL"}.get(opt := options.pop("opt", "all"), f"ENABLE_{opt.upper()}")
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    disabled = options.pop("disable", "").split("+")
    for library in LIBRARIES:
        settings.register_custom_ops_library(library)
    providers = [(name, options) for name in ort.get_available_providers() if name.lower() == f"{BACKEND}executionprovider"]
    if not providers:
        plugin = importlib.import_module(f"onnxruntime_ep_{BACKEND}")
        ort.register_execution_provider_library(BACKEND, plugin.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
        settings.add_provider_for_devices(devices[:1], options)
    session = ort.InferenceSession(path, settings, providers or None, disabled_optimizers=disabled, enable_fallback=False)
    print("onnxruntime", ort.__version__, session.get_providers())
    if not any(word in value.type for value in session.get_inputs() + session.get_outputs() for word in ("bfloat", "float8", "int4")):
        return session.run(None, feeds)
    # `run` cannot carry these types.
    values = {}
    for name, array in feeds.items():
        tensor = numpy_helper.from_array(array)
        values[name] = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
        ctypes.memmove(values[name].data_ptr(), tensor.raw_data, len(tensor.raw_data))
    results = session.run_with_ort_values(None, values)
    raw = [ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) for value in results]
    tensors = [onnx.TensorProto(data_type=x.element_type(), dims=x.shape(), raw_data=data) for x, data in zip(results, raw)]
    return [numpy_helper.to_array(tensor) for tensor in tensors]


def read(kind, values):
    data = []
    for number, value in enumerate(values):
        raw = (HERE / "test_data_set_0" / f"{kind}_{number}.pb").read_bytes()
        if value.type.HasField("sequence_type"):
            data.append(numpy_helper.to_list(onnx.SequenceProto.FromString(raw)))
        else:
            data.append(numpy_helper.to_array(onnx.TensorProto.FromString(raw)))
    return data


def main():
    graph = onnx.load(HERE / "model.onnx").graph
    feeds = dict(zip([value.name for value in graph.input], read("input", graph.input)))
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIMEOUT, exit=True)
    results = run(str(HERE / "model.onnx"), feeds, OPTIONS | (WORKAROUND if "--workaround" in sys.argv else {}))
    if not (HERE / "test_data_set_0" / "output_0.pb").exists():
        return
    for number, (got, right) in enumerate(zip(results, read("output", graph.output))):
        got, right = np.asarray(got), np.asarray(right)
        if got.shape != right.shape or (got.dtype != right.dtype and right.dtype != object):
            sys.exit(f"FAULT: output {number} is {got.dtype}{list(got.shape)}, not {right.dtype}{list(right.shape)}")
        if WORST and number == WORST[0] and differs(got[WORST[1]], right[WORST[1]], WORST[2]):
            sys.exit(f"FAULT: output {number} at {list(WORST[1])} is {got[WORST[1]]}, not {right[WORST[1]]}")


def differs(got, right, allowed):
    if allowed is None:  # exact, down to the sign of a zero
        return str(got) != str(right)
    return not abs(float(got) - float(right)) <= allowed


if __name__ == "__main__":
    main()
    print("The fault is gone.")
