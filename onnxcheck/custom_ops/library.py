"""The registered ops as a library that a stock ONNX Runtime session can load."""

import functools
from collections.abc import Callable

from onnxcheck.custom_ops import _shim
from onnxcheck.custom_ops.c_api import Api
from onnxcheck.custom_ops.registry import NodeInfo, Op, registered

_api = functools.cache(Api)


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
    node = NodeInfo(api.node_name(info), tuple(api.output_types(info)))
    call = op.bind(attributes, node)

    def compute(context: int) -> None:
        for index, (result, declared) in enumerate(
            zip(call(api.inputs(context)), node.output_types, strict=True)
        ):
            if declared is not None:
                api.write_output(context, index, result)

    return compute
