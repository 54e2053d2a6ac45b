"""A proved range holds whatever the inputs, and a watch sees tensors wherever they are."""

import numpy as np
import onnx
import pytest
from campaign.graphs import generate
from helpers import model, run_plain
from latent import FAULTY

from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.search.ranges import ANYTHING, Ranges
from onnxcheck.search.watch import Watch


def typed(source):
    loaded = load(source).model
    infer(loaded)
    return loaded


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Sigmoid(x) m = Mul(s, six) y = Sub(m, six)", (-6, 0)),
        ("t = Tanh(x) r = Relu(t) n = Neg(r) y = Transpose(n)", (-1, 0)),
        ("s = Mul(x, x) t = ReduceSum(s) y = Add(t, six)", (6, np.inf)),
        ("c = Sin(x) y = Clip(x, c, six)", ANYTHING),
        ("e = Exp(x) y = Sub(e, e)", ANYTHING),
        ("t = Tanh(x) y = Div(six, t)", ANYTHING),
    ],
)
def test_a_range_follows_from_the_ops(body, expected):
    graph = typed(model("(float[4,4] x) => (float[?,?] y)", body, constants="float six = {6}")).graph
    assert Ranges()[graph.outputs[0]] == expected


def test_integers_that_could_wrap_around_have_the_range_of_their_type():
    graph = typed(model("(uint8[4] x) => (uint8[4] y)", "y = Add(x, one)", constants="uint8 one = {1}")).graph
    assert Ranges()[graph.outputs[0]] == (0, 255)


def test_no_tensor_of_a_random_model_leaves_its_range():
    proved = 0
    for seed in range(30):
        source, feeds = generate(seed)
        loaded, ranges = typed(source), Ranges()
        bounded = {x.name: ranges[x] for node in loaded.graph for x in node.outputs if ranges[x] != ANYTHING}
        del source.graph.output[:]
        source.graph.output.extend(onnx.ValueInfoProto(name=name) for name in bounded)
        for scale in (1, 30) if bounded else ():
            scaled = {name: x * scale if x.dtype.kind == "f" else x for name, x in feeds.items()}
            for (name, (low, high)), data in zip(bounded.items(), run_plain(source, scaled), strict=True):
                slack = 1e-3 * np.abs(data.astype(float)).max(initial=0, where=np.isfinite(data))
                assert not ((data < low - slack) | (data > high + slack)).any(), (seed, name)
                proved += 1
    assert proved > 100


@pytest.fixture(scope="module")
def worker():
    with Worker(Spec.parse("cpu:opt=none")) as started:
        yield started


def test_a_watch_sees_into_the_branches_that_run(worker):
    x = np.full((4, 8), 2000, np.float32)
    with Watch(typed(FAULTY["branch in a branch"].models()[0]), ["a", "top", "p", "q"], worker) as watch:
        assert watch.run({"x": x, "mode": np.array(1)}, 1).keys() == {"a"}
        seen = watch.run({"x": x, "mode": np.array(0)}, 1)
    assert seen.keys() == {"top", "p"} and seen["top"] == 2000


def test_a_watch_gathers_the_iterations_of_a_loop(worker):
    with Watch(typed(FAULTY["bound in a loop"].models()[0]), ["m", "y"], worker) as watch:
        seen = watch.run({"x": np.full((4, 8), 2, np.float32)}, 1)
    assert seen["m"].tolist() == [3] * 32 + [4.5] * 32
    assert seen["y"].shape == (4, 8)
