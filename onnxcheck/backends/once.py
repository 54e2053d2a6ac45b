"""Steps that run once, with both sides getting the result."""

from collections.abc import Mapping

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.custom_ops.registry import lookup
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, attribute_values, name_of


def run_once(step: Step, inputs: Mapping[str, Value], pair: Pair) -> Outcome:
    """Runs a Python kernel here, and anything else on the reference, or on the candidate if that declines."""
    if step.role == "python":
        return run_python_kernel(step.region, inputs)
    [outcome] = run_region([pair.reference], step.region, inputs, keep=True)
    if isinstance(outcome, Failure) and outcome.kind == "unsupported":
        [outcome] = run_region([pair.candidate], step.region, inputs, keep=True)
    return outcome


def operand_arrays(region: Region, inputs: Mapping[str, Value]) -> list[Value]:
    """The inputs of a region's one node, in order."""
    known = {
        **{name_of(x): x.const_value.numpy() for x in region.constants if x.const_value is not None},
        **inputs,
    }
    return [None if value is None else known[name_of(value)] for value in region.nodes[0].inputs]


def run_python_kernel(region: Region, inputs: Mapping[str, Value]) -> Outcome:
    """Runs a region of one node, whose op was registered with `@onnx_op`, in this process."""
    [node] = region.nodes
    if (kernel := lookup(node.domain, node.op_type)) is None:
        return Failure("unsupported", f"no Python kernel is registered for {node.domain}.{node.op_type}")
    types = [None if value.dtype is None else value.dtype.numpy() for value in node.outputs]
    try:
        results = kernel.run(
            operand_arrays(region, inputs),
            attribute_values(node),
            node_name=name_of(node),
            output_types=types,
        )
    except Exception as error:
        return Failure("error", f"{type(error).__name__}: {error}")
    # Copied, since a kernel may return a view of an input.
    return Outputs(
        [np.array(x) for value, x in zip(node.outputs, results, strict=True) if value in region.outputs]
    )
