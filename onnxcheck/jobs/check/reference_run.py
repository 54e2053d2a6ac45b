"""Runs regions on the reference ahead of the judge, in chains where that gives the same results."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.backends.batches import start_chain
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.batch import Chain, may_be_merged
from onnxcheck.graph.plan import Plan
from onnxcheck.graph.region import Region, as_declared, name_of
from onnxcheck.graph.weights import weight_of

#: What one session is given: bytes of tensors, bytes of weights, and nodes. Beyond these, a session's own cost is
#: small beside its work, and memory grows for nothing.
TENSOR_BYTES, WEIGHT_BYTES, NODES = 8 << 20, 32 << 20, 500
#: Nothing else runs beside a region whose tensors take this much.
CROWDING_BYTES = 32 << 20
_UNKNOWN_SIZES = 4  # in one chain, since each of them may be large


class Expected(NamedTuple):
    """A region, its inputs, and what the reference made of them."""

    region: Region
    inputs: dict[str, Value]
    outputs: Outputs
    size: int  # the bytes of those tensors


class ReferenceRun:
    """Yields what the reference makes of regions in a row, up to a chain that fails. That is left in `failed`.

    `tensors` has what they read from earlier regions, and `axes` the sizes of the model's named axes.
    """

    def __init__(
        self,
        worker: Worker,
        plan: Plan,
        regions: Iterator[Region],
        tensors: Mapping[str, Value],
        axes: Mapping[str, int],
        *,
        keep: bool,
    ) -> None:
        self._worker, self._regions, self._axes, self._keep = worker, regions, axes, keep
        self._tensors = dict(tensors)
        self._last_readers = plan.last_readers
        self._upcoming = next(regions, None)
        self._largest = 0  # of the results so far, in bytes
        self.failed: Sequence[Region] = ()
        self.failure: Failure | None = None

    def __iter__(self) -> Iterator[Expected]:
        chain = self._next_chain()
        outcome = self._start(chain)
        while chain:
            result = outcome()
            if isinstance(result, Failure):
                self.failed, self.failure = chain, result
                return
            done = self._divide(chain, result)
            del result, outcome  # they hold the tensors
            chain = self._next_chain()
            is_crowded = sum(each.size for each in done) > CROWDING_BYTES
            if not is_crowded:
                outcome = self._start(chain)
            while done:
                yield done.pop(0)
            if is_crowded:
                outcome = self._start(chain)

    def _start(self, chain: Sequence[Region]) -> Callable[[], Outputs | Failure]:
        if not chain:
            return lambda: Outputs([])
        return start_chain(self._worker, Chain(chain), self._tensors, keep=self._keep)

    def _next_chain(self) -> list[Region]:
        chain: list[Region] = []
        tensors = weights = nodes = unknown = 0
        while region := self._upcoming:
            size = self._size_of(region)
            tensors += self._largest if size is None else size
            weights += weight_of(region)
            nodes += len(region.nodes)
            unknown += size is None
            fits = tensors <= TENSOR_BYTES and weights <= WEIGHT_BYTES and nodes <= NODES
            if chain and not (fits and unknown <= _UNKNOWN_SIZES and self._may_follow(region)):
                break
            chain.append(region)
            self._upcoming = next(self._regions, None)
        return chain

    def _may_follow(self, region: Region) -> bool:
        return self._worker.runs_node_by_node and not any(map(may_be_merged, region.nodes))

    def _size_of(self, region: Region) -> int | None:
        """Returns the bytes of a region's results, if their shapes are known before it runs."""
        total = 0
        for value in region.outputs:
            shape, dtype = value.shape, value.dtype
            if shape is None or dtype is None or dtype == ir.DataType.STRING:
                return None
            sizes = [
                dim if isinstance(dim, int) else self._axes.get(dim.value or "", -1) for dim in shape.dims
            ]
            if min(sizes, default=0) < 0:
                return None
            total += math.prod(sizes) * math.ceil(dtype.itemsize)
        return total

    def _divide(self, chain: Sequence[Region], result: Outputs) -> list[Expected]:
        """Gives each region its results, and keeps those that later ones read."""
        values, done = iter(result.values), []
        for region in chain:
            inputs = {name_of(value): self._read(value, region) for value in region.inputs}
            own = [next(values) for _ in region.outputs]
            for value, data in zip(region.outputs, as_declared(region, own), strict=True):
                if value in self._last_readers:
                    self._tensors[name_of(value)] = data
            size = bytes_in(own)
            self._largest = max(self._largest, size)
            outputs = Outputs(own, after=result.after)
            done.append(Expected(region, inputs, outputs, size + bytes_in(list(inputs.values()))))
        return done

    def _read(self, value: ir.Value, reader: Region) -> Value:
        is_last = self._last_readers[value] is reader
        return self._tensors.pop(name_of(value)) if is_last else self._tensors[name_of(value)]


def bytes_in(values: Sequence[Value]) -> int:
    """Returns the size of the tensors among some values."""
    return sum([value.nbytes for value in values if isinstance(value, np.ndarray)])
