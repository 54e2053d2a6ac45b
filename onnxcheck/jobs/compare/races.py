"""Has the converted model's nodes that write to shared places repeated with several threads, as `check` does."""

from functools import partial

from onnxcheck.align.flat_graph import results
from onnxcheck.align.trace import Trace
from onnxcheck.backends.pair import Pair
from onnxcheck.graph.region import name_of
from onnxcheck.graph.shared_writes import may_share_writes
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.races import RaceSearch
from onnxcheck.judge.region import judge_region
from onnxcheck.localize.suspect import Suspect


def racing_nodes(trace: Trace, races: RaceSearch, pair: Pair, policy: Policy, sample: int) -> list[Suspect]:
    """Returns a suspect for each node outside loops that fails with several threads, on the trace's values."""
    graph, suspects = trace.graph, []
    for node in filter(may_share_writes, graph.nodes):
        if node in graph.loops or node.outputs[0] not in trace:
            continue
        region = graph.carve([node], results(node))
        inputs = {name_of(value): trace[value] for value in region.inputs}
        observe = partial(pair.observe, region, inputs)
        judgement = races.judge(region, inputs, observe, partial(judge_region, policy=policy))
        if judgement and judgement.symptom:
            suspects.append(Suspect(region, inputs, judgement.symptom, sample, on_threads=True))
    return suspects
