"""The part of detection.py that is about `compare`: faults and false alarms in conversions of real models."""

from bisect import bisect_left
from functools import cache

import numpy as np
import onnx
from measure import fetch, sample_inputs
from onnx import numpy_helper
from recipes import RECIPES

import onnxcheck

SIZES = (1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)


def all_weights(weight, size, op_type):
    return weight * np.float32(1 + size)


def one_channel(weight, size, op_type):
    """Scales the output channel that is largest, since trained models have some that are dead."""
    by_channel = weight.T.copy() if op_type == "MatMul" else weight.copy()
    by_channel[np.abs(by_channel).reshape(len(by_channel), -1).sum(1).argmax()] *= np.float32(1 + size)
    return by_channel.T if op_type == "MatMul" else by_channel


FAULTS = {"a whole weight": all_weights, "one channel": one_channel}


def damaged(name, fault, size):
    """The original with every product's weight changed, and those nodes. Each site gets exact inputs.

    So one conversion serves for every size, and one run tests all of its sites apart.
    """
    model, victims = onnx.load(fetch(name)), []
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul") and (tensor := weights.get(node.input[1])):
            changed = fault(numpy_helper.to_array(tensor), size, node.op_type)
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
            victims.append(node.name)
    return model, victims


def smallest_fault(recipe, fault, folder):
    """The smallest size at which every victim is blamed, and how many are at the next smaller one."""

    @cache
    def found(size):
        original, victims = damaged(recipe.model, fault, size)
        report = onnxcheck.compare(original, recipe.converted(folder), sample_inputs(recipe.model))
        blamed = {node for finding in report.findings for node in finding.nodes}
        return len(blamed.intersection(victims)), len(victims)

    place = bisect_left(SIZES, True, key=lambda size: found(size)[0] == found(size)[1])
    below = " ({} of {} at {:g})".format(*found(SIZES[place - 1]), SIZES[place - 1]) if place else ""
    return (f"{SIZES[place]:g}" if place < len(SIZES) else "none") + below


def smallest_faults(models, only, folder):
    """Yields a row for each type and model."""
    firsts = {}
    for recipe in _chosen(models, only):
        firsts.setdefault((recipe.type, recipe.model), recipe)
    for recipe in firsts.values():
        yield [recipe, *(smallest_fault(recipe, fault, folder) for fault in FAULTS.values())]


def false_alarms(models, only, folder, seeds):
    """Yields a row for each sound conversion."""
    for recipe in _chosen(models, only):
        samples = [sample_inputs(recipe.model, seed) for seed in range(seeds)]
        report = onnxcheck.compare(fetch(recipe.model), recipe.converted(folder), samples)
        [error] = report.end_to_end
        errors = ("" if x is None else f"{x:.2g}" for x in (error.relative_error, error.deployed_error))
        yield [recipe, report.verdict, len(report.findings), *errors]


def _chosen(models, only):
    return [recipe for recipe in RECIPES if recipe.model in models and only in str(recipe)]
