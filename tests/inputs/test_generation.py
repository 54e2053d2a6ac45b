"""Generated inputs run in plain ONNX Runtime, give finite results, and are not trivial."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxcheck.errors import InputError
from onnxcheck.inputs.samples import gather_samples


def build(inputs, body, output="float[]", **weights):
    """A keyword gives a float weight by its shape."""
    text = f'<ir_version: 10, opset_import: ["": 21]> m ({inputs}) => ({output} y) {{ {body} }}'
    proto = onnx.parser.parse_model(text)
    for name, shape in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full(shape, 0.01, "f4"), name))
    model = ir.from_proto(proto)
    for node in model.graph.all_nodes():
        if node.op_type == "Constant":
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
    return model


def feeds_that_run(model, *args, **options):
    (sample,) = gather_samples(model, *args, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), settings)
    (y,) = session.run(None, sample.feeds)
    assert y.size and np.isfinite(y).all()
    return sample.feeds


HALVE = "MaxPool<kernel_shape=[2,2], strides=[2,2]>"
SIZES = {
    "inner size of a MatMul": (build("float[N,K] x", "y = MatMul(x, w)", w=(37, 4)), {"x": (2, 37)}),
    "unknown rank": (build("float[] x", "y = Conv(x, w)", w=(4, 3, 3, 3)), {"x": (2, 3, 64, 96)}),
    "grouped channels": (
        build("float[N,C,8,8] x", "y = Conv<group=3>(x, w)", w=(3, 5, 1, 1)),
        {"x": (2, 15, 8, 8)},
    ),
    "a long window": (build("float[N,1,T] x", "y = Conv(x, w)", w=(2, 1, 400)), {"x": (2, 1, 400)}),
    "an image size implied by a dense layer": (
        build("float[N,1,H,W] x", f"p = {HALVE}(x) f = Flatten(p) y = Gemm(f, w)", w=(14 * 14, 10)),
        {},
    ),
    "patches that match a position table": (
        build(
            "float[N,3,H,W] x",
            "c = Conv<strides=[16,16]>(x, w) f = Flatten<axis=2>(c) y = Add(f, p)",
            w=(2, 3, 16, 16),
            p=(196,),
        ),
        {"x": (2, 3, 224, 224)},
    ),
    "frames that match a position table": (
        build(
            "float[N,F,T] x", "c = Conv<pads=[1,1], strides=[2]>(x, w) y = Add(c, p)", w=(2, 80, 3), p=(1500,)
        ),
        {"x": (2, 80, 3000)},
    ),
    "channels last": (
        build("float[N,H,W,C] x", "t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w)", w=(2, 3, 3, 3)),
        {"x": (2, 32, 64, 3)},
    ),
    "a Reshape's divisor": (
        build("float[N,T] x", "s = Constant<value_ints=[0,-1,7]>() y = Reshape(x, s)"),
        {"x": (2, 7)},
    ),
    "two names for one size": (
        build("float[A,B] a, float[C,D] b", "y = Add(a, b)"),
        {"a": (2, 16), "b": (2, 16)},
    ),
    "one name for two sizes": (
        build(
            "float[N,D] a, float[N,D] b",
            "p = MatMul(a, v) q = MatMul(b, w) y = Add(p, q)",
            v=(5, 4),
            w=(9, 4),
        ),
        {"a": (2, 5), "b": (2, 9)},
    ),
    "three batches in one Concat": (
        build("float[A,2] a, float[B,2] b, float[C,2] c", "y = Concat<axis=1>(a, b, c)"),
        {"a": (2, 2), "b": (2, 2), "c": (2, 2)},
    ),
    "a batch that has to be 1": (
        build("float[N,4] x", "a = Constant<value_ints=[0]>() y = Squeeze(x, a)"),
        {"x": (1, 4)},
    ),
    "a short position table": (
        build(
            "float[N,T,4] x",
            """s = Shape(x) zero = Constant<value_int=0>() one = Constant<value_int=1>() t = Gather(s, one)
               at = Range(zero, t, one) p = Gather(table, at) y = Add(x, p)""",
            table=(6, 4),
        ),
        {},
    ),
}


@pytest.mark.parametrize(("model", "expected"), SIZES.values(), ids=SIZES)
def test_sizes_suit_the_ops(model, expected):
    feeds = feeds_that_run(model)
    assert {name: feeds[name].shape for name in expected} == expected
    assert expected or min(feeds["x"].shape[-2:]) > 1


def test_a_mask_covers_the_cache_and_the_new_tokens():
    model = build(
        "float[B,S,8] q, float[B,P,8] past, float[B,1,L] m",
        "k = Concat<axis=1>(past, q) t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) y = Add(s, m)",
    )
    feeds = feeds_that_run(model, dims={"S": 5, "P": 9})
    assert feeds["m"].shape == (2, 1, 14)
    assert min(min(value.shape[::2]) for value in feeds_that_run(model).values()) > 1


def test_symbols_get_distinct_sizes_above_one_and_floats_have_both_signs():
    x = feeds_that_run(build("float[A,B,C,D] x", "y = Relu(x)"))["x"]
    assert len(set(x.shape)) == 4 and min(x.shape) > 1 and x.min() < 0 < x.max()


def test_generated_sizes_follow_given_ones():
    model = build("float[N,T] a, float[N,T] b, float[?,1] c", "s = Add(a, b) y = Add(s, c)")
    feeds = feeds_that_run(model, {"a": np.ones((1, 7))})
    assert (feeds["b"].shape, feeds["c"].shape) == ((1, 7), (1, 1))
    assert feeds_that_run(model, shapes={"b": (4, 9)})["a"].shape == (4, 9)


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Acos", "Acosh", "Atanh", "Reciprocal"])
def test_floats_stay_in_the_domain(op):
    x = feeds_that_run(build("float[64,4] x", f"t = Transpose(x) y = {op}(t)"))["x"]
    assert len(np.unique(x)) > 200


@pytest.mark.parametrize(
    "body", ["s = Mul(x, x) y = Sqrt(s)", "two = Constant<value_float=2.0>() s = Pow(x, two) y = Sqrt(s)"]
)
def test_a_square_keeps_its_signed_input(body):
    assert feeds_that_run(build("float[64] x", body))["x"].min() < 0


def test_a_shifted_logarithm():
    feeds_that_run(build("float[64] x", "one = Constant<value_float=1.0>() d = Sub(one, x) y = Log(d)"))


def test_integer_divisors_are_not_zero():
    assert feeds_that_run(build("int32[99] a, int32[99] b", "y = Div(a, b)", "int32[]"))["b"].all()


@pytest.mark.parametrize(
    ("kind", "body", "top"),
    [
        ("int64", "y = Gather(table, i)", 49),
        ("int32", "y = Gather<axis=1>(table, i)", 2),
        ("float", "c = Cast<to=7>(i) f = Flatten(c) y = Gather(table, f)", 48),
        ("int64", "k = Constant<value_int=2>() s = Add(i, k) y = Gather(table, s)", 47),
        ("int64", "b = Cast<to=9>(i) y = Gather(table, i)", 49),
        (
            "int64",
            """c = Constant<value=bool {1}>()
               y = If(c) <then_branch = a () => (float[] p) { p = Gather(table, i) },
                          else_branch = b () => (float[] q) { q = Gather(table, i) }>""",
            49,
        ),
    ],
)
def test_indices_span_the_table(kind, body, top):
    indices = feeds_that_run(build(f"{kind}[2000] i", body, table=(50, 3)))["i"].astype(int)
    assert (indices.min(), indices.max()) == (0, top)


def test_a_mask_is_recognised_without_its_name():
    model = build(
        "int64[4,T] m",
        """f = Cast<to=1>(m) one = Constant<value_float=1.0>() big = Constant<value_float=-10000.0>()
           d = Sub(one, f) bias = Mul(d, big) y = Softmax(bias)""",
    )
    mask = feeds_that_run(model)["m"]
    assert mask[0].all() and mask[:, 0].all() and not mask[1:, -1].any()


def test_lengths_reach_the_sequence_length():
    model = build(
        "float[T,3,4] x, int32[3] n", "y = RNN<hidden_size=2>(x, w, r, , n)", w=(1, 2, 4), r=(1, 2, 2)
    )
    feeds = feeds_that_run(model, dims={"T": 6})
    assert feeds["n"].max() == 6 and feeds["n"].min() > 0


def test_a_scalar_takes_the_constant_that_it_is_compared_with():
    model = build("int64 r", "k = Constant<value_int=22050>() y = Equal(r, k)", "bool")
    assert feeds_that_run(model)["r"] == 22050


def test_a_loop_runs_a_few_times():
    model = build(
        "int64 n, bool go, float[9] x",
        """y = Loop(n, go, x) <body = b (int64 i, bool c, float[9] v) => (bool d, float[9] w) {
               d = Identity(c) w = Sqrt(v) }>""",
    )
    feeds = feeds_that_run(model)
    assert feeds["n"] == 3 and feeds["go"]


@pytest.mark.parametrize("op", ["Reshape", "Expand", "Tile", "ReduceSum", "Unsqueeze"])
def test_shape_operands(op):
    assert feeds_that_run(build("float[3,1,4] x, int64[3] s", f"y = {op}(x, s)"))["s"].any()


@pytest.mark.parametrize("kind", [kind for kind in ir.DataType if kind], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (40,)])
def test_every_type_is_generated_exactly(kind, shape):
    model = build("float[1] x", "y = Identity(x)")
    model.graph.inputs[0].dtype, model.graph.inputs[0].shape = kind, ir.Shape(shape)
    x = gather_samples(model)[0].feeds["x"]
    assert (x.dtype, x.shape, x.flags.c_contiguous) == (kind.numpy(), shape, True)
    assert x.size < 2 or len(set(x.tolist())) > 1


def test_sequences_and_optionals():
    feeds = gather_samples(build("seq(float[N,2]) s, optional(float[3]) o", "y = Identity(o)"))[0].feeds
    assert [part.shape for part in feeds["s"]] == [(2, 2)] * 3 and feeds["o"].shape == (3,)


def test_the_seed_decides_the_values():
    model = build("float[9] a, float[9] b", "y = Add(a, b)")
    first, other = (gather_samples(model, seed=seed)[0].feeds["b"] for seed in (1, 2))
    again = gather_samples(model, {"a": np.ones(9)}, seed=1)[0].feeds["b"]
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_says_what_was_generated():
    (sample,) = gather_samples(build("int64[N,T] ids", "y = Gather(table, ids)", table=(50, 3)))
    assert sample.generated == ["ids int64[2,16]: indices below 50"]


def test_a_node_that_no_size_suits_does_not_stop_the_search():
    model = build("float[N,K] x", "bad = Add(v, w) y = MatMul(x, w)", v=(3, 3), w=(37, 4))
    assert gather_samples(model)[0].feeds["x"].shape == (2, 37)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"M": 2}}, "--dim M.*'N'"),
        ({"dims": {"N": -1}}, "--dim N=-1"),
        ({"dims": {"N": 10**13}}, "'pixels'.*2 GiB"),
        ({"dims": {"N": 10**30}}, "'pixels'.*2 GiB"),
        ({"shapes": {"x": (2, 3)}}, "--shape.*'x'.*'pixels'"),
        ({"shapes": {"pixels": (2, 4)}}, r"--shape.*\[2,4\].*\[N,3\]"),
        ({"shapes": {"pixels": (2.5, 3)}}, "whole numbers"),
        ({"shapes": {"pixels": (2, 3)}, "dims": {"N": 4}}, "N=2.*--dim says 4"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        gather_samples(build("float[N,3] pixels", "y = Neg(pixels)"), **options)
