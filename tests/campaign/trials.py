"""Builds pairs of models whose right verdict is known, and classifies what `compare` says of them.

What is right comes from plain ONNX Runtime alone. A kind is a rewrite, a mutation, or a mutation followed by a
narrowing, such as "constant+qdq". A kind and a seed identify a pair.
"""

import warnings
import zlib
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import onnx
from campaign.graphs import generate, nodes_in
from campaign.mutations import MUTATIONS
from campaign.rewrites import REWRITES, renamed
from helpers import run_plain
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import onnxcheck

KINDS = [*REWRITES, *(name + then for then in ("", "+float16", "+qdq") for name in MUTATIONS)]
FAILURES = ("false alarm", "missed", "misplaced", "inconclusive", "warned")

# Relative L2 errors of the worst output, by precision: the most for a sound rewrite, and the least for a fault.
NEAR = {"float32": 1e-4, "float16": 5e-3, "int8": 0.05}
CLEAR = {"float32": 1e-3, "float16": 0.02, "int8": 0.2}
_NARROWS_TO = {"float16": "float16", "dynamic": "int8", "qdq": "int8"}
_REFUSALS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.NotImplemented,
    runtime.RuntimeException,
)


class NoPair(Exception):
    """This seed has no pair of this kind. The message says why."""


@dataclass
class Pair:
    original: onnx.ModelProto
    converted: onnx.ModelProto
    feeds: dict
    culprit: str = ""  # the mutated node, by its name in the original
    change: str = ""


def build(kind, seed):
    """Returns the pair of this kind and seed, or raises `NoPair`. Half of the pairs share no inner name."""
    model, feeds = generate(seed)
    rng = np.random.default_rng([seed, zlib.crc32(kind.encode())])
    mutation, _, rewrite = ("", "", kind) if kind in REWRITES else kind.partition("+")
    dtype = feeds["x"].dtype.name
    if rewrite in _NARROWS_TO and dtype != "float32":
        raise NoPair("the model is narrow already")
    precision = _NARROWS_TO.get(rewrite, dtype)
    pair = _mutated(model, feeds, rng, mutation, precision) if mutation else Pair(model, model, feeds)
    if rewrite:
        pair.converted = _rewritten(pair.converted, feeds, rng, rewrite, precision)
    if rng.random() < 0.5:
        pair.converted = renamed(pair.converted, feeds, rng, signature=False)
    return pair


def _mutated(model, feeds, rng, mutation, precision):
    """Tries the nodes in random order, until a mutation of one moves an output clearly."""
    right = _outputs(model, feeds)
    for index in rng.permutation(len(nodes_in(model))):
        mutant = deepcopy(model)
        node = nodes_in(mutant)[index]
        culprit = node.name
        change = MUTATIONS[mutation](mutant, node, rng)
        if change and CLEAR[precision] <= (error := _error(mutant, feeds, right)) < np.inf:
            return Pair(model, mutant, feeds, culprit, f"{change}, which moves an output by {error:.2g}")
    raise NoPair("no mutation moves an output clearly")


def _rewritten(model, feeds, rng, rewrite, precision):
    converted = REWRITES[rewrite](model, feeds, rng)
    if rewrite != "upgraded" and _wiring(converted) == _wiring(model):
        raise NoPair("the rewrite changes nothing")
    if (error := _error(converted, feeds, _outputs(model, feeds))) > NEAR[precision]:
        raise NoPair("the rewrite moves an output" if error < np.inf else "the rewritten model does not work")
    return converted


def _wiring(model):
    return sorted((node.op_type, *node.input) for node in nodes_in(model))


def _outputs(model, feeds):
    return [x.astype(np.float64) for x in run_plain(model, {model.graph.input[0].name: feeds["x"]})]


def _error(model, feeds, right):
    """Returns the relative L2 error of the worst output, or infinity if the model gives none to measure."""
    try:
        outputs = _outputs(model, feeds)
    except _REFUSALS:
        return np.inf
    pairs = list(zip(outputs, right, strict=True))
    if any(x.shape != y.shape or not np.isfinite(x).all() or not y.any() for x, y in pairs):
        return np.inf
    return max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs)


@dataclass
class Trial:
    pair: Pair
    report: onnxcheck.Report
    warnings: list[str]

    @property
    def failure(self):
        """One of `FAILURES`, or None. A fault that is reported at a second place too is misplaced."""
        places = [place for finding in self.report.findings for place in finding.places or [finding.nodes]]
        if self.warnings:
            return "warned"
        if self.report.verdict == "inconclusive":
            return "inconclusive"
        if not self.pair.culprit:
            return None if self.report.verdict == "pass" else "false alarm"
        if self.report.verdict == "pass":
            return "missed"
        return None if len(places) == 1 and self.pair.culprit in places[0] else "misplaced"

    def __str__(self):
        planted = f"{self.pair.culprit}: {self.pair.change}" if self.pair.culprit else "nothing"
        found = [f"{finding.places}: {finding.cause or finding.message}" for finding in self.report.findings]
        return "; ".join([self.failure or "right", f"planted {planted}", *found, *self.warnings])


def run(pair, *, search=False):
    """Has `compare` judge a pair, and records the warnings that it raises. `search` goes on from its inputs."""
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        report = onnxcheck.compare(pair.original, pair.converted, pair.feeds, search=search)
    return Trial(pair, report, [f"{x.filename}:{x.lineno}: {x.message!r}" for x in raised])
