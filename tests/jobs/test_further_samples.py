"""A further sample of `compare` starts from known sites, and shows all that it would if it were aligned afresh."""

import converters
import numpy as np
import onnx
import pytest
from helpers import model
from onnx import numpy_helper

import onnxcheck
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.further_samples import FurtherSamples
from onnxcheck.jobs.compare.impact import ImpactMeter

SIGNATURE = "(float[N, 32] x) => (float[N, 32] y)"
LAYERS = "a = MatMul (x, v) b = Add (a, bias) c = Tanh (b) y = MatMul (c, w)"


def samples(*scales, rows=16):
    rng = np.random.default_rng(0)
    return [{"x": (scale * rng.normal(size=(rows + at, 32))).astype("f")} for at, scale in enumerate(scales)]


def layers(body=LAYERS):
    proto, rng = model(SIGNATURE, body), np.random.default_rng(1)
    for name, shape in {"v": (32, 32), "w": (32, 32), "bias": (32,)}.items():
        proto.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.2, shape).astype("f"), name))
    return proto


@pytest.fixture
def converted(tmp_path):
    def convert(converter, source=None):
        onnx.save(source or layers(), tmp_path / "source.onnx")
        converter(tmp_path / "source.onnx", tmp_path / "target.onnx", samples(1, 1, 1))
        return tmp_path / "target.onnx"

    return convert


@pytest.fixture
def both_ways(monkeypatch):
    """Returns the report and how many samples were aligned. But for impacts, aligning all must give that report."""

    def compare(original, target, inputs, **options):
        aligned, align = [], Comparison.align
        with monkeypatch.context() as patch:
            patch.setattr(Comparison, "align", lambda *x: aligned.append(x) or align(*x))
            short = onnxcheck.compare(original, target, inputs, **options)
            count = len(aligned)
            patch.setattr(FurtherSamples, "can_follow", lambda *_: False)
            long = onnxcheck.compare(original, target, inputs, **options)
        for field in ("verdict", "findings", "notes", "nodes", "end_to_end", "not_checked"):
            assert getattr(short, field) == getattr(long, field)
        own_errors = [
            sorted((x.nodes, x.local_error, x.clipped) for x in each.sites) for each in (short, long)
        ]
        assert own_errors[0] == own_errors[1]
        return short, count

    return compare


@pytest.mark.parametrize("converter", ["optimized", "float16", "dynamic", "qdq", "qoperator", "four_bit"])
def test_sound_samples_of_any_size_are_aligned_once(converter, converted, both_ways):
    target = converted(getattr(converters, converter))
    report, aligned = both_ways(layers(), target, samples(1, 0.8, 1, 0.9), candidate="cpu:opt=none")
    is_saturating = any(x.kind == "deployed" for x in report.notes) or report.findings
    assert aligned == 1 or is_saturating  # as on a CPU without VNNI


@pytest.mark.parametrize(("converter", "scale"), [("float16", 1e5), ("qdq", 8)])
def test_a_range_that_a_later_sample_leaves_is_found(converter, scale, converted, both_ways):
    report, _ = both_ways(layers(), converted(getattr(converters, converter)), samples(1, 1, scale, 1))
    assert (report.verdict, report.findings[0].sample) == ("fail", 2)


def test_a_change_that_only_a_later_sample_reaches_is_found(both_ways):
    limit = "top = Constant <value = float {9}> () "
    clipped = layers(limit + LAYERS.replace("a = MatMul (x,", "held = Min (x, top) a = MatMul (held,"))
    report, aligned = both_ways(layers(), clipped, samples(1, 1, 5))
    assert ([x.sample for x in report.findings], aligned) == ([2], 2)


def test_a_rounding_inside_a_site_is_not_skipped(both_ways):
    narrow = "h = Cast <to = 10> (x) twice = Add (h, h) back = Sub (twice, h) y = Cast <to = 1> (back)"
    inputs = [{"x": np.full((4, 32), size, "f")} for size in (3, 5, 40_000)]
    report, _ = both_ways(model(SIGNATURE, "y = Identity (x)"), model(SIGNATURE, narrow), inputs)
    assert [(x.kind, x.sample) for x in report.findings] == [("special", 2)]


def test_pairs_that_were_made_among_zeros_are_made_again(converted, both_ways):
    plain = layers("a = MatMul (x, v) c = Tanh (a) y = MatMul (c, w)")
    report, aligned = both_ways(plain, converted(converters.float16, plain), samples(0, 1, 1))
    assert (report.verdict, aligned) == ("pass", 2)


def test_the_sample_with_the_largest_error_is_ranked(converted, monkeypatch):
    target, inputs = converted(converters.float16), samples(1, 30, 1, 1)
    worst = onnxcheck.compare(layers(), target, inputs[1])
    measured, measure = [], ImpactMeter.of_errors
    monkeypatch.setattr(ImpactMeter, "of_errors", lambda *x: measured.append(x[1]) or measure(*x))
    report = onnxcheck.compare(layers(), target, inputs)
    assert sum(map(bool, measured)) == 2
    assert report.end_to_end[0].relative_error == worst.end_to_end[0].relative_error
    assert (report.sites[0].nodes, report.sites[0].impact) == (worst.sites[0].nodes, worst.sites[0].impact)


def test_a_site_that_loses_more_on_a_lesser_sample_is_ranked_there():
    signature = "(float[64] x, float[64] z) => (float[64] y)"
    casts = "hx = Cast <to = 10> (x) hz = Cast <to = 10> (z) ha = Sin (hx) hb = Neg (hz) "
    narrow = model(signature, f"{casts} a = Cast <to = 1> (ha) b = Cast <to = 1> (hb) y = Add (a, b)")
    original = model(signature, "a = Sin (x) b = Neg (z) y = Add (a, b)")
    x = np.linspace(1, 2, 64, dtype="f")
    inputs = [{"x": 9 * x, "z": np.ones(64, "f")}, {"x": x, "z": x}]
    ranked = [
        [x.nodes for x in onnxcheck.compare(original, narrow, each).sites] for each in (inputs[:1], inputs)
    ]
    assert ranked == [[["a"]], [["a"], ["b"]]]


def test_a_remedy_holds_for_every_sample(converted):
    target, inputs = converted(converters.dynamic), samples(1, 3, 1)
    budget = 0.7 * onnxcheck.compare(layers(), target, inputs).end_to_end[0].relative_error
    remedy = onnxcheck.compare(layers(), target, inputs, max_error=budget).remedy
    assert remedy.nodes and remedy.relative_error <= budget
