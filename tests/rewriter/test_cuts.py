import onnx_ir as ir
import pytest
from helpers import ROOT, model, statuses
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxcheck
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.rewriter.cuts import FUSION_LIMIT, OPAQUE_LIMIT
from onnxcheck.rewriter.divide import NodeSelection, divide
from onnxcheck.rewriter.instrument import restore
from onnxcheck.rewriter.stored_region import decode_region

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"


def stored_regions(checked):
    return [step.region.node_names for step in restore(load(checked)).plan.steps]


def regions(proto, surviving):
    loaded = load(proto)
    infer(loaded.model)
    return divide(loaded.model, surviving, NodeSelection()).steps


def test_regions_are_what_the_optimiser_fuses():
    assert stored_regions(onnxcheck.rewrite(CNN, candidate="cpu:opt=extended"))[0] == ["conv", "norm", "relu"]
    assert stored_regions(onnxcheck.rewrite(CNN, candidate="cpu:opt=basic"))[0] == ["conv", "norm"]


def test_one_region_for_each_node():
    assert {len(names) for names in stored_regions(onnxcheck.rewrite(CNN, regions="node"))} == {1}


def test_an_opaque_candidate_gets_a_region_for_each_likely_fusion():
    found = stored_regions(onnxcheck.rewrite(CNN, candidate="onnx-reference"))
    assert found == [["conv", "norm", "relu"], ["pool", "flatten"], ["classify"], ["softmax"]]


def test_a_folded_weight_is_still_a_constant_for_each_consumer():
    body = "t = Transpose (w) a = MatMul (x, t) y = MatMul (a, t)"
    proto = model("(float[2,2] x) => (float[2,2] y)", body, constants="float[2,2] w = {1, 2, 3, 4}")
    assert stored_regions(onnxcheck.rewrite(proto)) == [["t", "a"], ["t", "y"]]


@pytest.mark.parametrize("choice", [{"ops": ["matmul"]}, {"nodes": ["class*"]}, {"nodes": "classify"}])
def test_selection_checks_only_the_regions_of_the_chosen_nodes(choice):
    report = onnxcheck.check(CNN, candidate="faulty:op=Conv", **choice)
    assert report.verdict == "pass"
    assert {name for name, status in statuses(report).items() if status != "skipped"} == {"classify"}


def test_a_selection_that_matches_nothing_is_refused():
    with pytest.raises(onnxcheck.InputError, match="no 'Erf' node"):
        onnxcheck.check(CNN, ops=["Erf"])


@settings(max_examples=40)
@given(st.data())
def test_regions_cover_any_graph_in_order_and_are_bounded(data):
    count = data.draw(st.integers(1, 90))
    ops = st.sampled_from(["Add", "Mul", "MatMul"])
    sources = [st.integers(max(0, i - 4), i) for i in range(count)]
    body = " ".join(
        f"t{i + 1} = {data.draw(ops)} (t{data.draw(s)}, t{data.draw(s)})" for i, s in enumerate(sources)
    )
    surviving = data.draw(st.none() | st.sets(st.sampled_from([f"t{i + 1}" for i in range(count)])))
    steps = regions(model(f"(float[2,2] t0) => (float[2,2] t{count})", body), surviving)
    available = {"t0"}
    for step in steps:
        assert {value.name for value in step.region.inputs} <= available
        assert len(step.region.nodes) <= (OPAQUE_LIMIT if surviving is None else FUSION_LIMIT)
        available |= {value.name for value in step.region.outputs}
    assert len({name for step in steps for name in step.region.node_names}) == count


def test_each_weight_is_stored_once():
    checked = ir.to_proto(onnxcheck.rewrite(CNN))
    assert sorted(tensor.name for tensor in checked.graph.initializer) == sorted(
        load(CNN).model.graph.initializers
    )
    stored = [
        x.s.decode() for node in checked.graph.node for x in node.attribute if x.name == "region" and x.s
    ]
    assert stored
    assert not any(decode_region(text).graph.initializer for text in stored)
