"""Loads a model and gets its plan, which says how it is cut: made anew, or as an instrumented model stores it."""

from onnxcheck import defaults
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.static_shapes import with_open_sizes
from onnxcheck.backends.worker import Worker
from onnxcheck.custom_ops.registry import DOMAIN
from onnxcheck.errors import InputError
from onnxcheck.graph.load import Loaded, ModelSource, load
from onnxcheck.graph.plan import Plan
from onnxcheck.graph.region import all_nodes
from onnxcheck.jobs.settings import Settings
from onnxcheck.rewriter.cuts import edges_of_shape_arithmetic
from onnxcheck.rewriter.divide import NodeSelection, divide
from onnxcheck.rewriter.instrument import Manifest, Restored, is_instrumented, restore
from onnxcheck.rewriter.probe import settle_types, surviving_names


def load_plain(model: ModelSource, settings: Settings, *, in_place: bool = False) -> Loaded:
    """Loads a model and types its tensors. An instrumented one stands for the model that it was made from."""
    settings.tell("loading")
    loaded = load(model, in_place=in_place)
    if is_instrumented(loaded.model):
        loaded = restore(loaded).loaded
    settle_types(loaded, settings.libraries)
    return loaded


def make_plan(loaded: Loaded, candidate: Worker, regions: str, selection: NodeSelection) -> Plan:
    """Cuts a model into regions: where the candidate's optimiser does, or with "node" after every node."""
    if regions not in ("auto", "node"):
        raise InputError(f"--regions {regions}: must be auto or node")
    selection.resolve(loaded.model)  # refuses a bad one before the slow part
    if regions == "node":
        surviving: set[str] | None = {
            x.name for node in all_nodes(loaded.model.graph) for x in node.outputs if x.name
        }
    else:
        surviving = surviving_names(loaded, candidate)
    # A model with open sizes does its arithmetic on shapes as it runs. Within a region that is given static shapes,
    # that would be folded away unchecked.
    apart = candidate.needs_static_shapes and with_open_sizes(loaded.model)
    return divide(
        loaded.model, surviving, selection, edges_of_shape_arithmetic(loaded.model.graph) if apart else set()
    )


def stored_plan(loaded: Loaded, settings: Settings) -> Restored:
    """Returns the plan and settings that `rewrite` stored in a model."""
    if is_instrumented(loaded.model):
        stored = restore(loaded)
        settle_types(stored.loaded, settings.libraries)
        return stored
    if not any(node.domain == DOMAIN for node in all_nodes(loaded.model.graph)):
        raise InputError(
            f"{loaded.label} is not instrumented: use `onnxcheck check`, or `onnxcheck rewrite` first"
        )
    # It has ParallelCheck or reference kernels placed by hand.
    settle_types(loaded, settings.libraries)
    manifest = Manifest.of(Spec.parse(defaults.REFERENCE), Spec.parse(defaults.CANDIDATE))
    return Restored(loaded, divide(loaded.model, None, NodeSelection()), manifest)
