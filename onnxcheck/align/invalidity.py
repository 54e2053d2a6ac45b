"""Says what is invalid about a converted node that a runtime has refused."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxcheck.align.control_flow import CONTROL_FLOW, is_well_formed, own_name
from onnxcheck.backends.messages import lacks_the_op
from onnxcheck.backends.outcome import Failure
from onnxcheck.graph.definitions import absence, breach_of_form, breach_of_types, mistyped_result


def invalid_form(node: ir.Node, opsets: Mapping[str, int], failure: Failure) -> str:
    """Says what makes a node invalid whatever it reads, or returns "".

    A runtime calls an op unsupported both if it lacks a kernel and if there is no such op.
    """
    if lacks_the_op(failure.message, node.op_type):
        return absence(node, opsets)
    return breach_of_form(node, opsets) if failure.loading else ""


def invalidity(node: ir.Node, opsets: Mapping[str, int], failure: Failure) -> str:
    """Says what makes a node invalid, in itself or in its types, or returns ""."""
    if (form := invalid_form(node, opsets, failure)) or not failure.loading:
        return form
    if node.op_identifier() in CONTROL_FLOW and not is_well_formed(node, opsets):
        return f"the inputs and outputs of {node.op_type} do not fit those of its subgraph"
    if breach := breach_of_types(node, opsets):
        return breach
    if not (mistyped := mistyped_result(node, opsets)):
        return ""
    result, real = mistyped
    verb = "still converts to" if node.op_type == "Cast" else "gives"
    return f"the model declares {own_name(result)!r} as {result.dtype}, but its {node.op_type} {verb} {real}"
