"""ONNX Runtime's CPU provider, with one op damaged on purpose.

The entry point in faulty-1.dist-info registers it wherever this folder is on the path.

    faulty:op=MatMul,fault=scale,size=1e-5
    faulty:op=Gemm,fault=ignore,attribute=beta

`op` or `node` (several joined by +) chooses the victims. With `needs=NODE`, a victim is damaged only in a model
where that node is upstream of it. `faulty` shows its optimised graph, and `faulty-opaque` does not.
`on=webgpu` or `on=openvino-runtime,precision=bf16` damages that backend instead.
With `inputs=N`, it shows only in a model with that many inputs or more.
With `slow=S`, a file takes S seconds to load as a whole model.
With `split=N`, the fault needs several threads, and then shows in one run of N.
"""

import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxcheck import Backend, Session
from onnxcheck.backends.ort import OrtBackend
from onnxcheck.graph.outline import graphs_in
from onnxcheck.numerics.dtypes import is_float


def scale(add, y, size):
    return add("Mul", y, add("CastLike", np.float64(1 + size), y))


def element(add, y, size):
    """Moves the first element by `size` times the largest magnitude."""
    flat = add("Reshape", y, np.array([-1]))
    step = add("Mul", add("ReduceMax", add("Abs", flat)), add("CastLike", np.float64(size), y))
    moved = add("Add", add("Gather", flat, np.array([0])), step)
    return add("Reshape", add("ScatterElements", flat, np.array([0]), moved), add("Shape", y))


def peak(add, y, size):
    """Scales the largest element alone, which a Relu is unlikely to erase."""
    return add("Where", add("Less", y, add("ReduceMax", y)), y, scale(add, y, size))


def float16(add, y, size):
    """Rounds to 11 bits by Veltkamp's splitting, since the provider would drop a pair of Casts."""
    spread = add("Mul", y, np.float32(2**13 + 1))
    return add("Sub", spread, add("Sub", spread, y))


def truncate(add, y, size):
    """Truncates toward zero, to a multiple of `size` times the largest magnitude."""
    step = add("Mul", add("ReduceMax", add("Abs", y)), np.float32(size))
    return add("Mul", add("Mul", add("Floor", add("Div", add("Abs", y), step)), step), add("Sign", y))


def nan(add, y, size):
    return element(add, y, np.nan)


def shape(add, y, size):
    return add("Concat", y, y, axis=0)


def unsigned_zero(add, y, size):
    return add("Where", add("Equal", y, np.float32(0)), add("Abs", y), y)


def beyond(add, y, size):
    """Doubles the elements whose magnitude is above `size`."""
    return add(
        "Where", add("Greater", add("Abs", y), add("CastLike", np.float64(size), y)), add("Add", y, y), y
    )


def lone(add, y, size):
    """Doubles a result whose first axis has the length `size`."""
    rows = add("Gather", add("Shape", y), np.array(0))
    return add("Where", add("Equal", rows, np.array(int(size))), add("Add", y, y), y)


DAMAGE = {
    x.__name__: x for x in (scale, element, peak, float16, truncate, nan, shape, unsigned_zero, beyond, lone)
}


def cancelling(add, x):
    """A Softplus as x + log(1 + exp(-x)), which is noise for negative x."""
    return add("Add", x, add("Log", add("Add", add("Exp", add("Neg", x)), np.float32(1))))


#: These take a node's inputs, and compute its result in a worse way.
REPLACEMENTS = {"cancelling": cancelling}


def narrow_sum(x, w):
    """A MatMul of matrices with an accumulator of their own type. It stands in for a model of that one node."""
    total = np.zeros((len(x), w.shape[1]), x.dtype)
    for column, row in zip(x.T, w, strict=True):
        total += np.outer(column, row)
    return total


def drift(y):
    """Every float is off by 0.01%, and every integer by 1."""
    if isinstance(y, dict):
        return {key: float(np.float32(value * 1.0001)) for key, value in y.items()}
    if is_float(y.dtype):
        return (y * 1.0001).astype(y.dtype)
    return np.asarray(~y if y.dtype == bool else y + ("?" if y.dtype == object else 1), y.dtype)


def tail(y):
    """Only the last element drifts, and only where it is left over by vectors of 8."""
    if y.size < 8 or not y.size % 8:
        return y
    return np.concatenate([y.ravel()[:-1], drift(y.ravel()[-1:])]).reshape(y.shape)


#: These act on the model's first output, whatever its type, so they suit a model of one node.
AFTERWARDS = {"drift": drift, "tail": tail}


class FaultySession(Session):
    def __init__(self, inner, fault, marker):
        self.inner, self.fault, self.marker = inner, fault, marker and Path(marker)

    def run(self, feeds):
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "hang" and not (self.marker and self.marker.exists()):
            if self.marker:  # hangs only once, and tells who it is
                self.marker.with_suffix(".new").write_text(str(os.getpid()))
                self.marker.with_suffix(".new").rename(self.marker)
            time.sleep(3600)
        if self.fault == "narrow_sum":
            return [narrow_sum(feeds["x"], feeds["w"])]
        first, *rest = self.inner.run(feeds)
        if (damage := AFTERWARDS.get(self.fault)) and first is not None:
            first = (
                [damage(x) if isinstance(x, dict) else np.asarray(damage(x)) for x in first]
                if isinstance(first, list)
                else damage(first)
            )
        return [first, *rest]


class RacingSession(Session):
    runs = itertools.count(1)  # of all sessions

    def __init__(self, sound, damaged, period):
        self.sound, self.damaged, self.period = sound, damaged, period

    def run(self, feeds):
        return (self.sound if next(self.runs) % self.period else self.damaged).run(feeds)


def sound_backend(options, libraries):
    name = options.get("on", "cpu")
    if name != "openvino-runtime":
        return OrtBackend(name, {"opt": options.get("opt", "all")}, libraries)
    from onnxcheck.backends.openvino_runtime import OpenVinoBackend

    return OpenVinoBackend(name, {"precision": options.get("precision", "f32")}, libraries)


class OpaqueBackend(Backend):
    takes_threads = True

    def __init__(self, name, options, libraries):
        super().__init__(name, options, libraries)
        self.fault, self.size = options.get("fault", "scale"), float(options.get("size", 0.01))
        self.inner = sound_backend(options, libraries)
        self.precision = self.inner.precision
        self.loads = 0

    def versions(self):
        return self.inner.versions()

    def load(self, program, *, threaded=False):
        model = onnx.load(program) if isinstance(program, Path) else onnx.load_model_from_string(program)
        victims = [
            (graph, node) for graph in graphs_in(model.graph) for node in graph.node if self.hits(graph, node)
        ]
        victims = [] if "split" in self.options and not threaded else victims
        victims = victims if len(model.graph.input) >= int(self.options.get("inputs", 0)) else []
        self.loads += bool(victims)
        if self.loads % int(self.options.get("every", 1)) > 1:  # a flaky fault
            victims = []
        if victims and self.fault == "error":
            raise RuntimeError("a planted load error")
        for graph, node in victims:
            if self.fault == "backwards":
                reverse_updates(graph, node)
            elif self.fault == "window":
                shift_window(node)
            elif self.fault == "ignore":
                for attribute in [x for x in node.attribute if x.name == self.options["attribute"]]:
                    node.attribute.remove(attribute)
            elif self.fault in ("reverse", "raise"):
                change_list(node, self.options["attribute"], self.fault, self.size)
            elif self.fault in DAMAGE | REPLACEMENTS:
                self.damage(model, graph, node)
        inner = self.inner.load(model.SerializeToString())
        return FaultySession(inner, self.fault if victims else None, self.options.get("marker"))

    def load_whole(self, program):
        """Stands for a session with all threads."""
        time.sleep(float(self.options.get("slow", 0)) if isinstance(program, Path) else 0)
        if "split" not in self.options or self.options.get("threads") == "1":
            return self.load(program)
        return RacingSession(
            self.load(program), self.load(program, threaded=True), int(self.options["split"])
        )

    def hits(self, graph, node):
        named = node.name in self.options.get("node", "").split("+") and node.name
        if not (named or node.op_type in self.options.get("op", "").split("+")):
            return False
        wanted, upstream = set(node.input), set()
        for other in reversed(graph.node) if "needs" in self.options else ():
            if not wanted.isdisjoint(other.output):
                wanted.update(other.input)
                upstream.add(other.name)
        return "needs" not in self.options or self.options["needs"] in upstream

    def damage(self, model, graph, node):
        output, added = node.output[0], []
        node.output[0] = f"{output}/sound"
        opset = next(each.version for each in model.opset_import if not each.domain)

        def add(op_type, *inputs, **attributes):
            name = f"{output}/damage{len(added)}"
            if op_type == "CastLike" and opset < 15:
                op_type, inputs, attributes = "Cast", inputs[:1], {"to": float_type_of(model)}
            names = [x if isinstance(x, str) else f"{name}/{i}" for i, x in enumerate(inputs)]
            for operand, given in zip(names, inputs, strict=True):
                if not isinstance(given, str):
                    graph.initializer.append(numpy_helper.from_array(np.asarray(given), operand))
            added.append(helper.make_node(op_type, names, [name], **attributes))
            return name

        if self.fault in REPLACEMENTS:
            REPLACEMENTS[self.fault](add, *node.input)
        else:
            DAMAGE[self.fault](add, node.output[0], self.size)
        added[-1].output[0] = output
        model.ir_version = max(model.ir_version, 4)
        position = next(index for index, other in enumerate(graph.node) if other is node or other == node)
        for offset, new in enumerate(added, position + 1):
            graph.node.insert(offset, new)


class FaultyBackend(OpaqueBackend):
    def optimize(self, program, scratch):
        return self.inner.optimize(program, scratch)


def float_type_of(model):
    """Old opsets have no CastLike. A model that holds any float16 is taken to compute in that."""
    types = {x.data_type for x in model.graph.initializer}
    types |= {x.type.tensor_type.elem_type for x in (*model.graph.input, *model.graph.output)}
    return TensorProto.FLOAT16 if TensorProto.FLOAT16 in types else TensorProto.FLOAT


def reverse_updates(graph, node):
    """Has a Scatter write its updates in the opposite order, which is no fault."""
    position = list(graph.node).index(node)
    backwards = {"start": -1, "end": -(2**62), "axis": 0, "step": -1}
    bounds = {f"{node.name}/{name}": x for name, x in backwards.items()}
    graph.initializer.extend(numpy_helper.from_array(np.array([x]), name) for name, x in bounds.items())
    for index in (1, 2):
        flipped = f"{node.name}/reversed{index}"
        graph.node.insert(position, helper.make_node("Slice", [node.input[index], *bounds], [flipped]))
        node.input[index] = flipped


def change_list(node, name, fault, size):
    """Reverses an attribute that is a list, or raises its last number."""
    [values] = [x.ints or x.floats or x.strings for x in node.attribute if x.name == name]
    if fault == "reverse":
        values.reverse()
    else:
        values[-1] += type(values[-1])(size)


def shift_window(node):
    """Moves a padded Conv or pooling window one cell along its last axis."""
    for pads in (attribute.ints for attribute in node.attribute if attribute.name == "pads"):
        last = len(pads) // 2 - 1
        if pads[last]:
            pads[last] -= 1
            pads[-1] += 1
