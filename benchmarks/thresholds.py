"""What the measured numbers in onnxcheck/thresholds.py rest on. Downloads the models on first use.

python benchmarks/thresholds.py [sums] [closeness] [whole]
"""

import math
import sys
from collections import defaultdict
from unittest.mock import patch

import numpy as np
from measure import fetch, sample_inputs, table

import onnxcheck
from onnxcheck import thresholds
from onnxcheck.jobs.check import regions, whole_model
from onnxcheck.judge import closeness
from onnxcheck.judge.spread import Noise, gaps
from onnxcheck.numerics import differences

UNIT = 2.0**-24
MODELS = ["minilm", "resnet"]
BACKENDS = ["cpu", "openvino-runtime:precision=f32", "webgpu"]


def sums():
    """The error of adding float32 terms one at a time, as the half-width of a uniform draw."""
    rng, rows = np.random.default_rng(0), []
    for count in (64, 768, 3072):
        widths = []
        for terms in (rng.normal(size=(4000, count)), rng.random((4000, count))):
            terms = terms.astype(np.float32)
            exact = terms.sum(1, dtype=np.float64)
            scale = np.abs(exact) if terms.min() >= 0 else np.linalg.norm(terms, axis=1)
            errors = (np.cumsum(terms, 1)[:, -1] - exact) / (UNIT * math.sqrt(count) * scale)
            widths.append(f"{math.sqrt(3) * errors.std():.2f}")
        rows.append([count, *widths])
    limits = ["in use", thresholds.SUM_NOISE_OF_NORM, thresholds.SUM_NOISE_OF_RESULT]
    table(["terms", "SUM_NOISE_OF_NORM", "SUM_NOISE_OF_RESULT"], [*rows, limits])


def closeness_of_healthy_runtimes():
    """The largest differences between healthy sides, over every float32 region of the real models."""
    found, judge = defaultdict(list), regions.judge_region

    def measuring(seen, policy):
        if not seen.failed:
            for output, expected, actual in zip(
                seen.region.outputs, seen.expected.values, seen.actual.values, strict=True
            ):
                if expected.dtype == np.float32:
                    found[closeness.multiplies(seen.region, output)].append(
                        differences.measure(expected, actual, UNIT)
                    )
        return judge(seen, policy)

    with patch.object(regions, "judge_region", measuring):
        for name in MODELS:
            for backend in BACKENDS:
                onnxcheck.check(fetch(name), sample_inputs(name), candidate=backend)
    rows = [
        [name, getattr(thresholds, name), tuple(np.max(found[multiplies], 0).round(2).tolist())]
        for name, multiplies in (("CLOSE_AFTER_PRODUCTS", True), ("CLOSE_OTHERWISE", False))
    ]
    table(["worst, rms and mean difference", "in use", "largest seen"], rows)


def whole_model_errors():
    """A healthy model's end-to-end error, against the two things that may explain it."""
    rows, judge = [], whole_model.judge_whole_model

    def measuring(run, parts, policy):
        [(name, expected)] = parts.expected.items()
        gap = gaps(expected, run.named(run.outcome)[name])
        replays = ((parts.replay("reference", Noise("f32", *x)), abs(x[1])) for x in thresholds.NOISY_REPLAYS)
        spread = np.max([gaps(expected, outputs[name]) / amplitude for outputs, amplitude in replays], 0)
        ratios = (gap / spread).max(), gap.max() / math.hypot(*parts.accepted), 1e-4 / spread[0]
        rows[-1] += [f"{ratio:.3g}" for ratio in ratios]
        return judge(run, parts, policy)

    with patch.object(whole_model, "judge_whole_model", measuring):
        for name in MODELS:
            for backend in BACKENDS:
                rows.append([f"{name} on {backend}"])
                onnxcheck.check(fetch(name), sample_inputs(name), candidate=backend)
    limits = ["in use", thresholds.WHOLE_MODEL_MARGIN, thresholds.WHOLE_MODEL_AMPLIFICATION, ""]
    headings = ["error over", "the spread", "the regions' differences", "a fault of 1e-4 over the spread"]
    table(headings, [*rows, limits])


if __name__ == "__main__":
    parts = {"sums": sums, "closeness": closeness_of_healthy_runtimes, "whole": whole_model_errors}
    for part in sys.argv[1:] or parts:
        parts[part]()
