"""Sparse initializers and Constants are read as the dense tensors that they stand for."""

import numpy as np
import onnx
import pytest
from helpers import model
from onnx import helper, numpy_helper

import onnxcheck
from onnxcheck.graph.load import load

DENSE = [[0, 2, 0], [0, 0, -3]]


def sparse(indices=(1, 5), dims=(2, 3), values=(2, -3)):
    return helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32(values), "w"), numpy_helper.from_array(np.int64(indices)), dims
    )


def with_initializer(tensor):
    proto = model("(float[N, 2] x) => (float[N, 3] y)", "y = MatMul(x, w)")
    proto.graph.sparse_initializer.append(tensor)
    return proto


def with_constant(tensor):
    proto = model("(float[N, 2] x) => (float[N, 3] y)", "y = MatMul(x, w)")
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], "w", sparse_value=tensor))
    return proto


@pytest.mark.parametrize("make", [with_initializer, with_constant])
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_both_kinds_of_indices_are_read_and_the_given_model_stays(make, indices):
    proto = make(sparse(indices))
    assert load(proto).model.graph[-1].inputs[1].const_value.numpy().tolist() == DENSE
    assert proto == make(sparse(indices))


def test_one_in_a_branch_is_read():
    branch = "b () => (float[2, 3] r) { r = Neg(w) }"
    proto = model(
        "(bool c) => (float[2, 3] y)", f"y = If <then_branch = {branch}, else_branch = {branch}> (c)"
    )
    for attribute in proto.graph.node[0].attribute:
        attribute.g.sparse_initializer.append(sparse())
    tensors = [x.const_value for graph in load(proto).model.graphs() for x in graph.initializers.values()]
    assert [tensor.numpy().tolist() for tensor in tensors] == [DENSE, DENSE]


@pytest.mark.parametrize("make", [with_initializer, with_constant])
def test_every_job_takes_them(make, tmp_path):
    onnx.save(make(sparse()), path := tmp_path / "model.onnx")
    assert onnxcheck.check(path).verdict == "pass"
    assert onnxcheck.run(onnxcheck.rewrite(path), {"x": np.eye(2)}).outputs[0]["y"].tolist() == DENSE
    assert onnxcheck.compare(path, with_constant(sparse([[0, 1], [1, 2]]))).verdict == "pass"
    [finding] = onnxcheck.compare(path, make(sparse(values=[2, -4]))).findings
    assert "is -4.0 at [1, 2], and was -3.0" in finding.cause


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (sparse([1, 6]), "indices of the sparse tensor 'w'"),
        (sparse([1, -1]), "indices of the sparse tensor 'w'"),
        (sparse([1, 2, 3]), "indices of the sparse tensor 'w'"),
        (sparse([[0, 1], [0, 3]]), "indices of the sparse tensor 'w'"),
        (sparse(dims=[2**20, 2**20]), "2 GB or more when dense"),
    ],
)
def test_a_malformed_or_huge_one_is_refused(tensor, words):
    with pytest.raises(onnxcheck.InputError, match=words):
        load(with_initializer(tensor))
