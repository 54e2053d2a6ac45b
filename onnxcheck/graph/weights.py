"""A model's weights. Those in a file are read each time that they are needed, so that they are never held."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxcheck.errors import InputError
from onnxcheck.graph.defects import InvalidModel
from onnxcheck.graph.region import Region, all_graphs
from onnxcheck.numerics import dtypes
from onnxcheck.protobuf import Span

#: A weight of this size is worth leaving in its file.
LARGE_BYTES = 32 << 10


class StoredTensor(ir.LazyTensor):
    """A weight that lies in a file. A runtime on this machine can read it there itself."""

    def __init__(self, file: Path, offset: int, like: ir.TensorProtocol) -> None:
        shape = tuple(like.shape.numpy())
        super().__init__(
            partial(_read, file, offset, like.dtype, shape), like.dtype, ir.Shape(shape), name=like.name
        )
        self.file, self.offset = file, offset

    def can_be_linked_from(self, folder: Path | None) -> bool:
        """Tells whether a model in this folder can have it as external data. Shape inference reads small ones."""
        return self.file.parent == folder and self.nbytes >= LARGE_BYTES and str(self.file).isprintable()


def leave_in_place(model: ir.Model, path: Path, spans: Mapping[str, Span]) -> None:
    """Has initializers read their data from the model's own file. Raises ValueError if that does not fit one."""
    file = path.resolve()
    for name, span in spans.items():
        value = model.graph.initializers[name]
        empty = value.const_value
        if not isinstance(empty, ir.serde.TensorProtoTensor) or empty.nbytes != span.end - span.start:
            raise ValueError(f"the data of {name!r} does not fit")
        value.const_value = StoredTensor(file, span.start, empty)


def bind_weights(model: ir.Model, path: Path | None) -> set[Path]:
    """Checks every weight, and parts it from the protobuf, which may be the caller's. Returns the data files."""
    files: set[Path] = set()

    def bound(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol | None:
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            try:
                return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
            except (ValueError, AssertionError) as error:
                raise InvalidModel.about(
                    tensor.name, f"the data of {tensor.name!r} does not fit its type and shape"
                ) from error
        if not isinstance(tensor, ir.ExternalTensor):
            return None
        file = _locate(tensor, path)
        files.add(file)
        return StoredTensor(file, tensor.offset or 0, tensor)

    bodies = [
        graph for function in model.functions.values() for graph in (function.graph, *function.subgraphs())
    ]
    for graph in (*all_graphs(model), *bodies):
        for value in graph.initializers.values():
            if (own := bound(value.const_value)) is not None:
                value.const_value = own
        for node in graph:
            for attr in list(node.attributes.data.values()):
                if attr.type == ir.AttributeType.TENSOR and (own := bound(attr.value)) is not None:
                    node.attributes[attr.name] = ir.AttrTensor(attr.name, own)
    return files


def weights(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in all_graphs(model):
        yield from (
            value.const_value for value in graph.initializers.values() if value.const_value is not None
        )


def _locate(tensor: ir.ExternalTensor, model_path: Path | None) -> Path:
    location = os.fspath(tensor.location)
    if model_path is None and not tensor.base_dir:
        raise InputError(f"its weights are in {location!r}, which only the model's path can locate")
    folder = (model_path.parent if model_path else Path(tensor.base_dir)).resolve()
    file = (folder / location).resolve()
    # Model caches link both the model and its data into one folder of blobs.
    homes = [folder, *([model_path.resolve().parent] if model_path else [])]
    if ".." in Path(location).parts or not any(file.is_relative_to(home) for home in homes):
        raise InputError(f"its external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise InvalidModel.about(tensor.name, f"its external data {folder / location} is missing")
    if not 0 <= (tensor.offset or 0) <= file.stat().st_size - tensor.nbytes:
        raise InvalidModel.about(
            tensor.name, f"its external data {folder / location} is truncated: it ends before {tensor.name!r}"
        )
    return file


def _read(file: Path, offset: int, dtype: ir.DataType, shape: tuple[int, ...]) -> ir.TensorProtocol:
    element = dtypes.from_onnx(dtype)
    raw = np.fromfile(file, np.uint8, dtypes.packed_size(element, int(np.prod(shape))), offset=offset)
    return ir.Tensor(dtypes.unpack(raw, element, shape), dtype)


def bytes_of(tensors: Iterable[ir.TensorProtocol | None]) -> int:
    """Returns the size of some constants, but for strings, whose size takes a pass over them."""
    return sum(x.nbytes for x in tensors if x is not None and x.dtype != ir.DataType.STRING)


def weight_of(region: Region) -> int:
    """Returns the bytes of a region's constants."""
    return bytes_of(value.const_value for value in region.constants)
