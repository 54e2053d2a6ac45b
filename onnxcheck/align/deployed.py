"""Runs a quantised site as a default session does, which fuses it with the quantisers before it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.region_runner import RegionRunner
from onnxcheck.align.views import grid_after
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.region import Region, name_of
from onnxcheck.numerics.dtypes import Array, is_float_tensor
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values


def runs_as_written(worker: Worker) -> bool:
    """Tells whether a backend has its optimiser off. If not, it is taken to be set up as it is deployed."""
    return worker.has_optimizer and worker.spec.get("opt") == "none"


@contextmanager
def as_deployed(worker: Worker) -> Iterator[None]:
    """Has a backend load models as a default session does. For jobs without a key."""
    with worker.configured({"opt": "all"} if runs_as_written(worker) else {}):
        yield


@dataclass(frozen=True)
class Deployment:
    """A site's result in the original's type and layout, as `Alignment.results` gives it, from two more runs."""

    deployed: Array  # with the kernels of a default session
    written: Array  # with each node computing what it says


@np.errstate(all="ignore")
def deploy(alignment: Alignment, site: Site, *, ask_oracle: bool) -> Deployment | None:
    """Runs a site with the optimiser and without. Returns None if a run fails, or its result is no float.

    With `ask_oracle` the oracle takes the place of the second run, for a kernel that may err without fusion.
    For an op that it lacks, ONNX Runtime's own precise kernels do.
    """
    worker, (_, actual) = alignment.converted.runner.worker, alignment.results(site)
    if not is_float_tensor(actual):
        return None
    region, inputs = with_quantizers(alignment, site)
    runner = RegionRunner(worker)
    with as_deployed(worker):
        fused = runner.run(region, inputs.__getitem__)
    plain: list[Value] | Failure = [alignment.computed(region.outputs[0])]
    if region is not site.converted:
        with worker.configured({"opt": "none"} if worker.has_optimizer else {}):
            plain = runner.run(region, inputs.__getitem__)
    if isinstance(fused, Failure) or isinstance(plain, Failure) or fused[0].shape != plain[0].shape:
        return None
    written = _by_oracle(region, inputs) if ask_oracle else None
    if ask_oracle and written is None and worker.is_ort:
        with worker.configured({"opt": "all", "session.x64quantprecision": "1"}):
            precise = runner.run(region, inputs.__getitem__)
        written = None if isinstance(precise, Failure) else precise[0]

    # These runs also round the site's inputs, which is the error of other sites. So only differences count.
    def carried_over(result: Value) -> Array:
        return np.asarray(actual + (site.view.decode(result) - site.view.decode(plain[0])))

    return Deployment(carried_over(fused[0]), actual if written is None else carried_over(written))


def with_quantizers(alignment: Alignment, site: Site) -> tuple[Region, dict[ir.Value, Value]]:
    """Returns a site's converted nodes with the quantisers that its inputs come through, and what they read."""
    own = site.converted
    nodes, inputs = list(own.nodes), dict[ir.Value, Value]()
    for value in own.inputs:
        pair = _quantizers_before(value)
        source = pair[0].inputs[0] if pair else None
        if source and source not in (*own.inputs, *inputs) and source.producer() not in own.nodes:
            nodes += pair
            inputs[source] = alignment.given(value)
        else:
            inputs[value] = alignment.given(value)
    if len(nodes) == len(own.nodes):
        return own, inputs
    return alignment.converted.graph.carve(nodes, own.outputs), inputs


def _quantizers_before(value: ir.Value) -> list[ir.Node]:
    """Returns the QuantizeLinear and the DequantizeLinear that make a tensor, if they have the same grid."""
    last = value.producer()
    codes = last.inputs[0] if last and last.op_type == "DequantizeLinear" else None
    first = codes.producer() if codes else None
    if not (last and first and first.op_type == "QuantizeLinear" and first.inputs[0]):
        return []
    grid = grid_after(first, 0)
    is_alike = grid and grid == grid_after(last, 0) and first.inputs[0].dtype == value.dtype
    return [first, last] if is_alike else []


def _by_oracle(region: Region, inputs: dict[ir.Value, Value]) -> Value:
    try:
        return right_values(region, {name_of(value): data for value, data in inputs.items()})[0]
    except (NoOracle, InvalidInputs):
        return None
