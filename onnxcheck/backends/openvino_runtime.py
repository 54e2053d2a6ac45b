"""OpenVINO itself, without ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxcheck.backends.base import Backend, Program, Session, Unsupported, Value
from onnxcheck.numerics import dtypes
from onnxcheck.protobuf import initializer_names, mapped

try:
    import openvino as ov
except ModuleNotFoundError:
    raise RuntimeError("install it with: pip install openvino") from None

_NO_KERNEL = re.compile(
    r"No conversion rule|(not|n't) support|[Uu]nsupported|[Nn]ot implemented|only support|Only .* is supported"
    r"|Unknown (activation function|type)|[Ii]nput element type must be|input must be a constant"
)
_WRAPPING = re.compile(
    r"Exception from \S+:\d+:|Check 'false' failed| at \S+:\d+:?|FrontEnd API failed with \w+:"
    r"|Model wasn't fully converted\.|Failed operations detailed log:|-- \S+ with a message:"
    r"|While validating (ONNX )?node '.*'( with friendly_name '.*')?:|Summary:\s*-- Conversion is failed for: .*"
)
_NARROW = {"bf16": 16, "f8e4m3": 17, "f8e5m2": 19, "u4": 21, "i4": 22, "f4e2m1": 23, "f8e8m0": 24}  # to ONNX
_PRECISION = "INFERENCE_PRECISION_HINT"


class OpenVinoSession(Session):
    def __init__(self, compiled: Any, constants: set[str]) -> None:
        self._compiled, self._constants = compiled, constants
        self._request = compiled.create_infer_request()

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        if not all(isinstance(value, np.ndarray) for value in feeds.values()):
            raise Unsupported("OpenVINO takes only tensors")
        if not self._constants.isdisjoint(feeds):
            raise Unsupported("OpenVINO takes no value for an input that has a default")
        try:
            # A port has the names of every tensor that was merged into it, or only that of a Dropout's result.
            ports = self._compiled.inputs
            known = [
                feeds.keys() & {*port.get_names(), port.get_node().get_friendly_name()} for port in ports
            ]
            others = (name for name in feeds if not any(name in names for names in known))
            for port, names in zip(ports, known, strict=True):
                data = feeds[min(names) if names else next(others)]
                self._request.set_tensor(port, _to_openvino(data, port.get_element_type()))
            self._request.infer()
        except RuntimeError as error:
            raise _classified(error) from None
        return [_from_openvino(tensor) for tensor in self._request.output_tensors]


class OpenVinoBackend(Backend):
    session_overhead = 2 << 20  # and two threads

    def __init__(self, name: str, options: Mapping[str, str], libraries: Sequence[str]) -> None:
        super().__init__(name, {}, libraries)
        self.refuse_options()
        self.options = dict(options)
        self.device = self.options.pop("device", "CPU").upper()
        self.takes_threads = self.device == "CPU"
        if "precision" in self.options:
            self.options[_PRECISION] = self.options.pop("precision").lower()
        if "threads" in self.options:
            self.options["INFERENCE_NUM_THREADS"] = self.options.pop("threads")
        self.core = ov.Core()
        # Ask what it will really do: the default depends on the processor, and a request can be overridden.
        x = ov.opset13.parameter([2], np.float32)
        trial = self.core.compile_model(ov.Model(ov.opset13.relu(x), [x]), self.device, self.options)
        used = trial.get_property(_PRECISION).get_type_name()
        self.precision = used if used in ("bf16", "f16") else "f32"

    def versions(self) -> dict[str, str]:
        return {"openvino": ov.__version__}

    def load(self, program: Program) -> Session:
        try:
            model = self.core.read_model(str(program) if isinstance(program, Path) else program)
            compiled = self.core.compile_model(model, self.device, self.options)
            with mapped(program) if isinstance(program, Path) else memoryview(program) as data:
                return OpenVinoSession(compiled, initializer_names(data))
        except Exception as error:
            raise _classified(error) from None


def _classified(error: Exception) -> Exception:
    kind = Unsupported if _NO_KERNEL.search(str(error)) else RuntimeError
    return kind(_WRAPPING.sub("", str(error)).strip() or str(error))


def _to_openvino(array: dtypes.Array, element_type: Any) -> Any:
    if array.dtype == object:
        return ov.Tensor(array.astype(str))
    tensor = ov.Tensor(element_type, ov.Shape(list(array.shape)))
    if array.size:
        tensor.data.reshape(-1).view(np.uint8)[:] = dtypes.pack(array)
    return tensor


def _from_openvino(tensor: Any) -> dtypes.Array:
    kind, shape = tensor.element_type.get_type_name(), tuple(tensor.shape)
    if kind == "string":
        return tensor.str_data.astype(object).reshape(shape)
    if kind not in _NARROW:
        return np.array(tensor.data)
    return dtypes.unpack(
        np.array(tensor.data).reshape(-1).view(np.uint8), dtypes.from_onnx(_NARROW[kind]), shape
    )
