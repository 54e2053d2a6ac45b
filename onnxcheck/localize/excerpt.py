"""Shows a submodel as a few lines of ONNX text."""

import onnx

from onnxcheck.localize.submodel import Submodel
from onnxcheck.oracle.forest import ML

_MOST_LINES = 12
_MOST_ELEMENTS = 4  # of a constant that is shown by value


def excerpt(submodel: Submodel) -> str:
    """Returns the text. Tensors get short names, and small constants appear by value."""
    short: dict[str, str] = {"": ""}

    def name(tensor: str) -> str:
        return short.setdefault(
            tensor, tensor if len(tensor) <= 12 and tensor.isidentifier() else f"t{len(short)}_"
        )

    lines = []
    for value in (*submodel.region.inputs, *submodel.region.constants):
        tensor, data = value.const_value, submodel.feeds.get(value.name or "")
        if tensor is not None and tensor.size <= _MOST_ELEMENTS:
            short[value.name or ""] = "{" + ", ".join(map(str, tensor.numpy().flat)) + "}"
        else:
            shape = getattr(data if tensor is None else tensor, "shape", ())
            lines.append(f"{str(value.dtype).lower()}[{','.join(map(str, shape))}] {name(value.name or '')}")
    lines = [f"({', '.join(lines)})"] if lines else []
    for node in submodel.nodes[:_MOST_LINES]:
        shown = [x for x in node.attribute if node.domain != ML or not _is_long(x)]
        texts = [str(onnx.helper.printable_attribute(attribute))[:40] for attribute in shown]
        attributes = ", ".join(texts + ["..."] * (len(shown) < len(node.attribute)))
        op = f"{node.domain}.{node.op_type}".lstrip(".") + (f" <{attributes}>" if attributes else "")
        inputs = ", ".join(map(name, node.input))
        lines.append(f"{', '.join(map(name, node.output))} = {op} ({inputs})")
    if len(submodel.nodes) > _MOST_LINES:
        lines.append(f"... and {len(submodel.nodes) - _MOST_LINES} more nodes")
    return "\n".join(lines)


def _is_long(attribute: onnx.AttributeProto) -> bool:
    """Tells whether an attribute is a list that holds weights, as those of a forest do."""
    return len(attribute.ints) + len(attribute.floats) + len(attribute.strings) > _MOST_ELEMENTS
