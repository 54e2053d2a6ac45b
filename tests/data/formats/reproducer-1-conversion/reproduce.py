"""Runs original.onnx and converted.onnx, and exits non-zero while the converted one fails or differs.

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

# Each model's backend, and its options. None for the original stands for its stored output.
ORIGINAL = ('cpu', {'opt': 'none'})
CONVERTED = ('cpu', {'opt': 'none'})
LIBRARIES = []
TIMEOUT = 65.0
# How the converted model holds the result: the type that it must have, the scale and zero point of its codes,
# and the Reshape, Transpose and Reshape that give it the original's layout.
TYPE = 'float32'
CODES = None
LAYOUT = None
# The worst element: its tensor, its index, and half of the error that it had.
WORST = (0, (2,), 1.9200243949890137)
MAX_ERROR = None  # relative L2
HERE = Path(__file__).parent


def load_ort(backend, path, options):
    import importlib

    import onnxruntime as ort

    settings = ort.SessionOptions()
    level = {"none": "DISABLE_ALL"}.get(opt := options.pop("opt", "all"), f"ENABLE_{opt.upper()}")
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    settings.intra_op_num_threads = int(options.pop("threads", 0))
    disabled = options.pop("disable", "").split("+")
    for key in [key for key in options if key.startswith("session.")]:
        settings.add_session_config_entry(key, options.pop(key))
    for library in LIBRARIES:
        settings.register_custom_ops_library(library)
    providers = [(name, options) for name in ort.get_available_providers() if name.lower() == f"{backend}executionprovider"]
    if not providers:
        plugin = importlib.import_module(f"onnxruntime_ep_{backend}")
        if plugin.get_ep_name() not in [device.ep_name for device in ort.get_ep_devices()]:
            ort.register_execution_provider_library(backend, plugin.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
        settings.add_provider_for_devices(devices[:1], options)
    session = ort.InferenceSession(path, settings, providers or None, disabled_optimizers=disabled, enable_fallback=False)
    print("onnxruntime", ort.__version__, session.get_providers())
    if not any(word in value.type for value in session.get_inputs() + session.get_outputs() for word in ("bfloat", "float8", "float4", "int4", "int2")):
        return lambda feeds: session.run(None, feeds)
    return lambda feeds: run_with_narrow_types(session, feeds)


def run_with_narrow_types(session, feeds):
    """`run` cannot carry these types."""
    import ctypes

    import onnxruntime as ort

    values = {}
    for name, array in feeds.items():
        tensor = numpy_helper.from_array(array)
        values[name] = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
        ctypes.memmove(values[name].data_ptr(), tensor.raw_data, len(tensor.raw_data))
    results = session.run_with_ort_values(None, values)
    raw = [ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) for value in results]
    tensors = [onnx.TensorProto(data_type=x.element_type(), dims=x.shape(), raw_data=data) for x, data in zip(results, raw)]
    return [numpy_helper.to_array(tensor) for tensor in tensors]


def read(folder, kind, values):
    messages = {
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
        "map_type": (onnx.MapProto, numpy_helper.to_dict),
    }
    data = []
    for number, value in enumerate(values):
        message, convert = messages.get(value.type.WhichOneof("value"), (onnx.TensorProto, numpy_helper.to_array))
        data.append(plain(convert(message.FromString((HERE / folder / f"{kind}_{number}.pb").read_bytes()))))
    return data


def plain(value):
    """Gives maps the keys and values that a runtime has."""
    if isinstance(value, dict):
        return {key.decode() if isinstance(key, bytes) else key: item.item() for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def differs(got, right, allowed):
    if allowed is None:  # exact, down to the sign of a zero
        return str(got) != str(right)
    return not abs(float(got) - float(right)) <= allowed


def result(side, load, backend):
    graph = onnx.load(HERE / f"{side}.onnx").graph
    if backend is None:
        return read(f"{side}_data", "output", graph.output)[0]
    feeds = dict(zip([value.name for value in graph.input], read(f"{side}_data", "input", graph.input)))
    return load(backend[0], str(HERE / f"{side}.onnx"), dict(backend[1]))(feeds)[0]


def tensors(value):
    if isinstance(value, dict):
        return [np.array(sorted(value), object), np.array([value[key] for key in sorted(value)])]
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors(item)]
    return [] if value is None else [np.asarray(value)]


def decoded(got, right):
    if TYPE and got.dtype.name != TYPE:
        sys.exit(f"FAULT: the result is {got.dtype}, not {TYPE}")
    if LAYOUT and got.size == right.size:
        got = got.reshape(LAYOUT[0]).transpose(LAYOUT[1]).reshape(LAYOUT[2])
    if CODES:
        got = (got.astype(np.float32) - CODES[1]) * np.float32(CODES[0])
    if got.shape != right.shape:
        sys.exit(f"FAULT: the result has the shape {list(got.shape)}, not {list(right.shape)}")
    return got.astype(right.dtype)


def main():
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIMEOUT, exit=True)
    original = tensors(result("original", load_ort, ORIGINAL))
    converted = tensors(result("converted", load_ort, CONVERTED))
    if len(converted) != len(original):
        sys.exit(f"FAULT: the result has {len(converted)} tensors, not {len(original)}")
    for number, (got, right) in enumerate(zip(converted, original)):
        got = decoded(got, right)
        if WORST and number == WORST[0] and differs(got[WORST[1]], right[WORST[1]], WORST[2]):
            sys.exit(f"FAULT: the result at {list(WORST[1])} is {got[WORST[1]]!r}, not {right[WORST[1]]!r}")
        if MAX_ERROR is not None:
            got, right = got.astype(np.float64), right.astype(np.float64)
            error = np.linalg.norm(got - right) / (np.linalg.norm(right) or 1)
            if not error <= MAX_ERROR:
                sys.exit(f"FAULT: the relative error is {error:.2g}, above {MAX_ERROR}")


if __name__ == "__main__":
    main()
    print("The fault is gone.")
