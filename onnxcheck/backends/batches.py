"""Runs a batch or a chain of regions on a worker, and gives each region its share of the outcome."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxcheck.backends.base import Linked, Program, Value
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.graph.batch import Batch, Chain
from onnxcheck.graph.region import Region, name_of
from onnxcheck.graph.save import INLINE_BYTES, fitting_shape
from onnxcheck.graph.weights import StoredTensor, weight_of

#: The outputs of each region, or None for one that has to run alone, since it is not clear where it ran.
Shares = list[Outputs | None]


def start_batch(
    worker: Worker, batch: Batch, inputs: Sequence[Mapping[str, Value]], *, keep: bool
) -> Callable[[], Shares | Failure]:
    """Starts regions on their own inputs, and returns what waits for them. `keep` holds on to the session."""
    declared = (
        _declared(x, given[name_of(x)])
        for region, given in zip(batch.regions, inputs, strict=True)
        for x in region.inputs
    )
    key = (Batch, *batch.regions, *declared) if keep else None
    outcome = worker.start(_job(worker, batch, batch.feeds(inputs), key))

    def shares() -> Shares | Failure:
        result = outcome()
        return result if isinstance(result, Failure) else _shares(batch, result)

    return shares


def start_chain(
    worker: Worker, chain: Chain, tensors: Mapping[str, Value], *, keep: bool
) -> Callable[[], Outputs | Failure]:
    """Starts regions in a row, and returns what waits for them. `tensors` has the inputs of the row."""
    feeds = {name_of(value): tensors[name_of(value)] for value in chain.inputs}
    key = (Chain, *chain.regions, *(_declared(x, feeds[name_of(x)]) for x in chain.inputs)) if keep else None
    return worker.start(_job(worker, chain, feeds, key))


def can_be_linked(region: Region) -> bool:
    """Tells whether a region has weights to leave in their file, and few enough others for one protobuf."""
    folder = _folder_of_weights([region])
    tensors = (value.const_value for value in region.constants)
    linked = sum(x.nbytes for x in tensors if isinstance(x, StoredTensor) and x.can_be_linked_from(folder))
    return linked > 0 and weight_of(region) - linked <= INLINE_BYTES


def _job(worker: Worker, parts: Batch | Chain, feeds: Mapping[str, Value], key: Hashable) -> Job:
    def program() -> Program:
        folder = _folder_of_weights(parts.regions) if worker.takes_links else None
        model = parts.serialized(feeds, folder)
        return Linked.of(model, folder) if folder else model

    outputs = sum(len(region.outputs) for region in parts.regions)
    return Job(program, feeds, key, outputs=outputs, size=sum(map(weight_of, parts.regions)))


def _folder_of_weights(regions: Sequence[Region]) -> Path | None:
    tensors = (value.const_value for region in regions for value in region.constants)
    return next((tensor.file.parent for tensor in tensors if isinstance(tensor, StoredTensor)), None)


def _declared(value: ir.Value, data: Value) -> Hashable:
    """Returns the shape that an input is declared with, unless that is the model's own."""
    shape = fitting_shape(value, data)
    return None if shape is value.shape else str(shape)


def _shares(batch: Batch, result: Outputs) -> Shares:
    """Divides the results. A runtime renames the nodes that it fuses, and those belong to no region."""
    if len(batch.regions) == 1:
        return [result]
    values = batch.split(result.values)
    if result.on_device is None and not result.elsewhere:
        return [Outputs(own, after=result.after) for own in values]
    proved, elsewhere, folded = set(result.on_device or ()), set(result.elsewhere), set(result.folded)
    has_strays = bool(elsewhere.difference(*batch.node_names))
    shares: Shares = []
    for region, names, own in zip(batch.regions, batch.node_names, values, strict=True):
        real = dict(zip(names, region.node_names, strict=True))
        on_device = [real[name] for name in names if name in proved]
        is_clear = elsewhere.isdisjoint(names) and (
            len(on_device) == len(names) or (on_device and not has_strays)
        )
        share = replace(result, values=own, elsewhere=(), on_device=on_device)
        shares.append(replace(share, folded=[real[x] for x in names if x in folded]) if is_clear else None)
    return shares
