"""The attention of language models: the runtime is accepted, and one that misreads a setting is not."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from against_runtime import bounds, check, codes, node, normal, run
from helpers import need_backend

import onnxcheck
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle

SIZE = 16


def tables(base=10000.0, pairs=SIZE // 2):
    angles = np.arange(64)[:, None] / base ** (np.arange(pairs) / pairs)
    return np.cos(angles).astype("f"), np.sin(angles).astype("f")


def grouped(totals=(7,), length=3, capacity=4, *more, base=10000.0, added=None, dtype="f", **attributes):
    """Four heads on two, with rotary embedding. `more` are the inputs from `position_ids` on."""
    batch, added = len(totals), length if added is None else added
    inputs = [normal(batch, length, 4 * SIZE), *(normal(batch, added, 2 * SIZE, seed=x) for x in (1, 2))]
    inputs += [normal(batch, 2, capacity, SIZE, seed=x) for x in (3, 4)]
    inputs += [np.int32(totals) - 1, np.int32(max(totals)), *tables(base), *more]
    inputs = [x.astype(dtype) if x is not None and x.dtype == "f" else x for x in inputs]
    defaults = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    return node("ms.GroupQueryAttention", *inputs, **defaults | attributes)


def accepts(case, results):
    return all(x.contains(result).all() for x, result in zip(bounds(case), results, strict=True))


WINDOWED = {"sliding_window_cache": 1, "local_window_size": 4}
GROUPED = {
    "prompt": grouped([5], 5, 0),
    "padded prompt": grouped([5, 2], 5, 0),
    "token": grouped([5, 3], 1, 4),
    "chunk": grouped(),
    "shared buffer": grouped([7], 3, 12),
    "padded chunks": grouped([7, 3], 3, 12, *[None] * 7, np.int32([3, 1])),
    "window": grouped(local_window_size=3),
    "windowed cache": grouped([11, 5], 1, 6, **WINDOWED),
    "windowed cache, long step": grouped([19], 9, 6, **WINDOWED),
    "both directions": grouped([5, 2], 5, 0, causal=0),
    "cache of another layer": grouped([7], 3, 7, added=0),
    "positions": grouped([7], 3, 4, np.int64([[9, 2, 30]])),
    "positions of a prompt": grouped([3], 3, 0, np.int64([[9, 2, 30]])),
    "cap, bias and sinks": grouped([7], 3, 4, None, normal(1, 4, 3, 7), normal(4), softcap=1.5),
    "scores": grouped(qk_output=1, outputs=4),
    "weights": grouped(qk_output=2, outputs=4, smooth_softmax=1),
}


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_attention_accepts_the_runtime(name):
    check(GROUPED[name])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ({}, {"base": 10100.0}),
        ({}, {"rotary_interleaved": 1}),
        ({}, {"scale": 0.2501}),
        ({}, {"smooth_softmax": 1}),
        ({"local_window_size": 5}, {"local_window_size": 6}),
        ({"softcap": 50.0}, {}),
        ({"totals": [7], "capacity": 9}, {"totals": [6], "capacity": 9}),
        ({"dtype": "e"}, {"dtype": "e", "base": 20000.0}),
        ({"dtype": "e"}, {"dtype": "e", "scale": 0.28}),
    ],
    ids=str,
)
def test_a_misread_setting_is_out_of_bounds(right, wrong):
    case = grouped(**right)
    assert accepts(case, run(case))
    assert not accepts(case, run(grouped(**wrong)))


def test_only_padding_and_spare_room_are_left_open():
    y, keys, values = bounds(grouped([5, 2], 5, 8))
    assert (y.free.all(2) == (np.arange(5) >= [[5], [2]])).all()
    for cache in keys, values:
        assert (cache.free.any((1, 3)) == (np.arange(8) >= [[5], [2]])).all()


def test_what_a_buffer_holds_beyond_its_tokens_is_not_read():
    model, feed = grouped([7, 3], 1, 12)
    clean = bounds((model, feed))[0]
    for name in ("x3", "x4"):
        feed[name][0, :, 6:] = feed[name][1, :, 2:] = np.nan
    assert (bounds((model, feed))[0].hi == clean.hi).all()


@pytest.mark.parametrize(
    ("case", "error"),
    [
        (grouped([9], 1, 4), InvalidInputs),
        (grouped([7], 3, 4, np.int64([[1, 2, 64]])), InvalidInputs),
        (grouped(k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR"), NoOracle),
    ],
    ids=["short cache", "position beyond the tables", "quantised cache"],
)
def test_the_oracle_says_why_it_has_no_answer(case, error):
    with pytest.raises(error):
        bounds(case)


def test_normalised_heads_are_those_of_a_normalisation_before_the_op():
    gains = normal(SIZE), normal(SIZE, seed=1)
    model, feed = grouped()
    for name, gain in zip(("x0", "x1"), gains, strict=True):
        heads = feed[name].reshape(-1, SIZE)
        feed[name] = (heads / np.sqrt((heads**2).mean(1, keepdims=True) + 0.1) * gain).reshape(1, 3, -1)
    assert accepts(grouped([7], 3, 4, *[None] * 5, *gains, qk_norm_epsilon=0.1), run((model, feed)))


def run_in_place(case, shared):
    """Runs with the buffers of some inputs as those of outputs, which `shared` maps."""
    model, feed = case
    session = ort.InferenceSession(model.SerializeToString())
    binding, values = (
        session.io_binding(),
        {k: ort.OrtValue.ortvalue_from_numpy(v.copy()) for k, v in feed.items()},
    )
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    for output, source in shared.items():
        binding.bind_ortvalue_output(output, values[source])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def test_a_cache_may_be_updated_in_place():
    case = grouped([7, 3], 1, 12)
    assert accepts(case, run_in_place(case, {"y1": "x3", "y2": "x4"}))


@pytest.mark.parametrize("length", [40, 1])
def test_sparse_attention_sees_only_the_blocks_of_its_layout(length):
    def sparse(columns):
        inputs = [normal(1, length, 4 * SIZE), *(normal(1, length, 2 * SIZE, seed=x) for x in (1, 2))]
        inputs += [normal(1, 2, 48, SIZE, seed=x) for x in (3, 4)]
        inputs += [np.int32([[0, 1, 3, 5]] * 2), np.int32(columns), np.int32(40), np.int32([40]), *tables()]
        settings = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": 1}
        return node("ms.SparseAttention", *inputs, outputs=3, **settings)

    layouts = [[0, 0, 1, 1, 2], [0, 0, 1, 0, 2]]
    results = run_in_place(sparse(layouts), {"y1": "x3", "y2": "x4"})
    assert accepts(sparse(layouts), results)
    assert not accepts(sparse(layouts[::-1]), results)


def test_paged_attention_is_grouped_attention_on_each_sequence():
    settings = {"local_window_size": 5, "softcap": 2.0}
    steps = grouped([7], 3, 4, **settings), grouped([2], 2, 0, **settings)
    feeds, results = [feed for _, feed in steps], [run(step) for step in steps]
    tokens = (np.concatenate([feed[name][0] for feed in feeds]) for name in ("x0", "x1", "x2"))
    pools = np.zeros((2, 3, 4, 2, SIZE), "f")  # pages of 4 tokens
    pools[:, 2] = [feeds[0][name][0].swapaxes(0, 1) for name in ("x3", "x4")]
    layout = np.int32([0, 3, 5]), np.int32([4, 0]), np.int32([[2, 0], [1, -1]])
    settings |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    y, keys, _ = bounds(node("ms.PagedAttention", *tokens, *pools, *layout, *tables(), **settings))
    right = np.concatenate([each[0][0] for each in results])
    assert y.contains(right).all() and not y.contains(right * 1.001).all()
    assert np.allclose(keys.value[0, :3], results[0][1][0, :, 4:].swapaxes(0, 1), atol=1e-6)


Q, K, V = (normal(2, 5, 16, seed=x) for x in range(3))
PAST = [normal(2, 2, 8, 8, seed=x) for x in (1, 2)]
WEIGHTS, BIAS = normal(16, 48, scale=0.2), normal(48, scale=0.2)


def multi_head(*inputs, **attributes):
    return node("ms.MultiHeadAttention", *inputs, num_heads=2, **attributes)


def test_packed_inputs_are_the_same_attention():
    results = run(multi_head(Q, K, V, BIAS))
    heads = [x.reshape(2, 5, 2, 8) for x in (Q, K, V)]
    assert accepts(multi_head(np.stack(heads, 3), None, None, BIAS), results)
    assert accepts(multi_head(Q, np.stack(heads[1:], 3), None, BIAS), results)
    assert not accepts(multi_head(np.stack(heads[::-1], 3), None, None, BIAS), results)


def test_multi_head_attention_gives_its_scores():
    case = multi_head(Q, K, V, None, None, None, *PAST, outputs=4)
    case[0].graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(case)


@pytest.mark.parametrize("beams", [[[0] * 8, [1] * 8], [[1, 0, 1] + [0] * 5, [0, 0, 1] + [1] * 5]])
def test_multi_head_attention_appends_to_a_buffer_and_follows_beams(beams):
    token = [x[:, :1] for x in (Q, K, V)]
    case = multi_head(*token, None, None, None, *PAST, np.int32([3]), np.int32([beams]), outputs=3)
    results = run_in_place(case, {"y1": "x6", "y2": "x7"})
    assert accepts(case, results)
    assert not bounds(case)[0].free.any()


def test_attention_with_a_shared_buffer_is_attention_on_its_filled_part():
    settings = {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    y, present = run(node("ms.Attention", Q, WEIGHTS, BIAS, None, np.stack(PAST)[:, :, :, :2], **settings))
    inputs = Q, WEIGHTS, BIAS, None, np.stack(PAST), None, np.int32([2])
    shared = node("ms.Attention", *inputs, past_present_share_buffer=1, **settings)
    assert accepts(shared, [y, np.pad(present, [(0, 0)] * 3 + [(0, 1), (0, 0)])])


def test_rotary_attention_turns_its_heads_as_gpt_neox_does():
    query, key, value = np.split(Q @ WEIGHTS + BIAS, 3, 2)
    query, key = (run(node("ms.RotaryEmbedding", x, [0], *tables(pairs=4)))[0] for x in (query, key))
    case = node("ms.Attention", Q, WEIGHTS, BIAS, num_heads=2, do_rotary=1)
    assert accepts(case, run(multi_head(query, key, value)))
    assert not accepts(case, run(node("ms.Attention", Q, WEIGHTS, BIAS, num_heads=2)))


@pytest.mark.parametrize(
    ("both_ways", "buckets"),
    [(1, [3, 3, 2, 2, 1, 0, 5, 6, 6, 7, 7]), (0, [7, 6, 5, 2, 1, 0, 0, 0, 0, 0, 0])],
)
def test_relative_positions_fall_into_the_buckets_of_t5(both_ways, buckets):
    table = np.arange(16, dtype="f").reshape(8, 2)
    case = node("ms.RelativePositionBias", table, [41], [41], max_distance=20, is_bidirectional=both_ways)
    distances = np.array([-20, -10, -6, -2, -1, 0, 1, 2, 6, 10, 20])
    assert (bounds(case)[0].value[0, 1, 20, 20 + distances] == 8 + np.array(buckets)).all()


def layer(accuracy_level):
    """A projection in four bits with its attention, as backends that show no fusions get them in one region."""
    model, feed = grouped([16], 16, 0, scale=0.5)
    weights = {"codes": codes(8 * SIZE, 8, 16), "scales": np.full((8 * SIZE, 8), 0.04, "f")}
    weights |= {name: feed[name] for name in ("x5", "x6", "x7", "x8")}
    graph, sizes = model.graph, {"K": 256, "N": 8 * SIZE, "block_size": 32, "accuracy_level": accuracy_level}
    graph.node[0].input[:5] = "packed", "", "", "", ""
    graph.node.insert(
        0,
        onnx.helper.make_node(
            "MatMulNBits", ["x", "codes", "scales"], ["packed"], domain="com.microsoft", **sizes
        ),
    )
    graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    del graph.input[:]
    graph.input.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 16, 256]))
    return model, {"x": normal(1, 16, 256)}


def test_int8_inputs_of_a_projection_leave_its_attention_bounded():
    y = bounds(layer(4))[0]
    assert not y.free.any()
    assert accepts(layer(4), run(layer(4))) and accepts(layer(4), run(layer(0)))


@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_check_names_the_side_that_ignores_a_setting(accuracy_level):
    model, feed = layer(accuracy_level)
    assert onnxcheck.check(model, feed, reference="oracle", candidate="faulty-opaque").verdict == "pass"
    candidate = "faulty-opaque:op=GroupQueryAttention,fault=ignore,attribute=scale"
    [finding] = onnxcheck.check(model, feed, candidate=candidate).findings
    assert (finding.op_types, finding.wrong_side) == (["GroupQueryAttention"], "candidate")


def test_webgpu_may_fill_padding_in_its_own_way():
    model, feed = grouped([5, 2], 5, 0)
    assert onnxcheck.check(model, feed, candidate=need_backend("webgpu")).verdict == "pass"
