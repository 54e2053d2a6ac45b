"""Small language models with a cache, in the forms that exporters write."""

import numpy as np
from helpers import model, run_plain
from onnx import numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

WORDS, WIDTH = 48, 32
_OPSETS = '"": 21, "com.microsoft": 1'


def _with_weights(proto, seed=0, base=1e4):
    rng = np.random.default_rng(seed)
    angles = np.outer(np.arange(64), base ** -np.linspace(0, 1, 8, endpoint=False))
    weights = {name: rng.normal(size=(WIDTH, WIDTH)) / 4 for name in ("wq", "wk", "wv")}
    weights |= {"table": rng.normal(size=(WORDS, WIDTH)), "head": rng.normal(size=(WIDTH, WORDS)) / 3}
    weights |= {"places": rng.normal(size=(64, WIDTH)), "cos": np.cos(angles), "sin": np.sin(angles)}
    read = str(proto.graph)
    used = (
        numpy_helper.from_array(x.astype("f"), name) for name, x in weights.items() if f'"{name}"' in read
    )
    proto.graph.initializer.extend(used)
    return proto


def _signature(cache, others, present=None):
    inputs = ", ".join(f'float[{cache}] "past_key_values.0.{part}"' for part in ("key", "value"))
    outputs = ", ".join(f'float[{present or cache}] "present.0.{part}"' for part in ("key", "value"))
    return (
        f"(int64[batch, new] input_ids, {others}, {inputs}) => (float[batch, new, {WORDS}] logits, {outputs})"
    )


def fused(*, window=-1, base=1e4, buffer=False):
    """As the genai builder writes it, with the size of a head left open. With `buffer`, lengths are inputs."""
    lengths = """
        used = ReduceSum <keepdims = 0> (attention_mask, one)
        last = Sub(used, one)
        seqlens_k = Cast <to = 6> (last)
        width = Shape <start = 1> (attention_mask)
        total_sequence_length = Cast <to = 6> (width)"""
    signature = _signature(
        "batch, 2, past_length, size", "int64[batch, total] attention_mask", "batch, 2, total, size"
    )
    if buffer:
        signature = _signature("batch, 2, 24, 16", "int32[batch] seqlens_k, int32[1] total_sequence_length")
    body = f"""{"" if buffer else lengths}
        x = Gather(table, input_ids)
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        attention, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 2, do_rotary = 1, local_window_size = {window}>
            (q, k, v, "past_key_values.0.key", "past_key_values.0.value", seqlens_k, total_sequence_length, cos, sin)
        mixed = Add(x, attention)
        logits = MatMul(mixed, head)"""
    return _with_weights(model(signature, body, constants="int64[1] one = {1}", opsets=_OPSETS), base=base)


def spelled_out(*, prepends=False, merged=False):
    """As optimum writes it, with positions. `merged` reads the cache only in one branch of an If."""
    values = 'v, "past_key_values.0.value"' if prepends else '"past_key_values.0.value", v'
    joined = f'{{0}} = Concat <axis = 1> ("past_key_values.0.key", k) {{1}} = Concat <axis = 1> ({values})'
    cache = joined.format('"present.0.key"', '"present.0.value"')
    if merged:
        cache = f""""present.0.key", "present.0.value" = If (use_cache_branch) <
            then_branch = cached () => (keys, values) {{ {joined.format("keys", "values")} }},
            else_branch = fresh () => (new_keys, new_values) {{ new_keys = Identity(k) new_values = Identity(v) }}>"""
    others = "int64[batch, new] position_ids" + ", bool[1] use_cache_branch" * merged
    body = f"""
        word = Gather(table, input_ids)
        place = Gather(places, position_ids)
        x = Add(word, place)
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        {cache}
        turned = Transpose <perm = [0, 2, 1]> ("present.0.key")
        scores = MatMul(q, turned)
        shares = Softmax(scores)
        attention = MatMul(shares, "present.0.value")
        logits = MatMul(attention, head)"""
    return _with_weights(model(_signature("batch, past_length, 32", others, "batch, total, 32"), body))


def four_bits(proto, nodes_to_exclude=None):
    quantizer = MatMulNBitsQuantizer(proto, block_size=16, nodes_to_exclude=nodes_to_exclude)
    quantizer.process()
    return quantizer.model.model


def greedy(proto, prompt, steps, forced=None):
    """The last logits of each step of `fused` on plain ONNX Runtime, which reads its own tokens or `forced` ones."""
    ids, keys, values, found = prompt, *np.zeros((2, 1, 2, 0, 16), "f"), []
    for step in range(steps):
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, prompt.size + step), np.int64)}
        logits, keys, values = run_plain(
            proto, feeds | {"past_key_values.0.key": keys, "past_key_values.0.value": values}
        )
        found.append(logits[0, -1].astype(float))
        ids = np.array([[found[-1].argmax() if forced is None else forced[step]]])
    return np.array(found)
