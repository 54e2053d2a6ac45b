"""The registered ops as a library that a stock ONNX Runtime session can load."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxcheck.custom_ops import _shim
from onnxcheck.custom_ops.c_api import Api
from onnxcheck.custom_ops.registry import NodeInfo, Op, registered

_api = functools.cache(Api)

# Between CPU nodes that it runs in float32, ONNX Runtime retypes a float16 custom op as well, and renames its
# tensors with this prefix. The kernel still gets, and must return, the types that the model declares.
_WIDENED = "InsertedPrecisionFreeCast_"
_FLOAT16 = np.dtype(np.float16)


def library_path() -> str:
    """The path for `SessionOptions.register_custom_ops_library`, which adds every op registered by then."""
    return _shim.__file__


def add_ops(options: int, api_base: int) -> None:
    """What `RegisterCustomOps` in _shim.c calls."""
    api, ops = _api(api_base), registered()
    for name in dict.fromkeys(op.domain for op in ops):
        api.add_domain(options, _domain(api, name, tuple(op for op in ops if op.domain == name)))


@functools.cache  # a domain has to outlive every session that uses it, so it is shared and never released
def _domain(api: Api, name: str, ops: tuple[Op, ...]) -> int:
    tables = [_shim.new_op(op.op_type, op.max_inputs or 0, functools.partial(_kernel, api, op)) for op in ops]
    return api.create_domain(name, tables)


def _kernel(api: Api, op: Op, info: int) -> Callable[[int], None]:
    attributes = {
        name: value for name in op.attribute_types if (value := api.attribute(info, name)) is not None
    }
    names = api.output_names(info)
    widened = [name.startswith(_WIDENED) for name in names]
    types = [
        _FLOAT16 if wide else api.output_type(info, index) if name else None
        for index, (name, wide) in enumerate(zip(names, widened, strict=True))
    ]
    narrow = [
        k for k, name in enumerate(api.input_names(info) if any(widened) else ()) if name.startswith(_WIDENED)
    ]
    written = [
        (k, api.output_type(info, k) if widened[k] else dtype) for k, dtype in enumerate(types) if names[k]
    ]
    call = op.bind(attributes, NodeInfo(api.node_name(info), tuple(types)))

    def compute(context: int) -> None:
        inputs: list[Any] = api.inputs(context)
        for index in narrow:
            inputs[index] = inputs[index].astype(_FLOAT16)
        results = call(inputs)
        for index, dtype in written:
            api.write_output(context, index, results[index].astype(dtype, copy=False))

    return compute
