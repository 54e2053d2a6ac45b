"""Which of a region's nodes are proved to have run on the backend's own device."""

from onnxcheck.backends.outcome import Outputs
from onnxcheck.graph.region import Region, foldable, name_of


def fell_back(region: Region, outputs: Outputs) -> set[str]:
    """Runtimes rename and fuse nodes, so every doubt counts as a fallback."""
    if outputs.on_device is None and not outputs.elsewhere:
        return set()
    names, proved, elsewhere = set(region.node_names), set(outputs.on_device or ()), set(outputs.elsewhere)
    if not proved or elsewhere - names:
        return names - proved
    # A node that is listed nowhere was fused into another, or folded on the CPU.
    folded = {*map(name_of, foldable(region.nodes)), *names.intersection(outputs.folded)} - proved
    return elsewhere | folded | (names - proved if elsewhere and proved <= names else set())
