"""Sequences, optionals, strings and control flow."""

from itertools import product

import numpy as np
import onnx
import onnx.parser

from onnxcheck.cases.generators import generates
from onnxcheck.cases.ops.movement import VALUES, parts, resized
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import Array, to_onnx

_NUMBERS = ("float32", "float16", "int32", "int64")


def _sequence(d: Sketch) -> tuple[Array, ...]:
    return tuple(d.values(d.shape(1, 2)) for _ in range(d.between(1, 4)))


@generates("SequenceConstruct", without=VALUES)
def sequence_construct(d: Sketch) -> None:
    d.node(*_sequence(d))


@generates("SequenceEmpty", without=[*VALUES, "wide", "scalar", "empty"])
def sequence_empty(d: Sketch) -> None:
    d.node(dtype=to_onnx(d.dtype))


@generates("SequenceLength", "SequenceAt", "SequenceErase", "SequenceInsert", without=VALUES)
def by_position(d: Sketch) -> None:
    sequence = _sequence(d)
    position = d.uniform([], -len(sequence), len(sequence) - 1, d.pick("i", "q"))
    position_or_end = position if d.op_type == "SequenceAt" else d.maybe(position)
    d.node(sequence, tensor=d.values(d.shape(1, 2)), position=position_or_end)


@generates("ConcatFromSequence", without=VALUES)
def concat_from_sequence(d: Sketch) -> None:
    shape, stacks = d.shape(1, 3), d.flag()
    axis = d.axis(len(shape) + bool(stacks))
    shapes = [shape if stacks else resized(shape, axis, size) for size in d.several(d.between(1, 3), 1, 3)]
    d.node(tuple(map(d.values, shapes)), axis=axis, new_axis=stacks)


@generates("SplitToSequence", without=[*VALUES, "empty"], rounds=3)
def split_to_sequence(d: Sketch) -> None:
    x = d.values(d.shape(1, 3))
    axis = d.maybe(d.axis(x.ndim))
    d.node(x, d.maybe(d.between(1, 3), parts(d, x.shape[axis or 0], 3)), axis=axis, keepdims=d.maybe(0, 1))


@generates("Optional", without=VALUES, types=_NUMBERS)
def optional(d: Sketch) -> None:
    d.node(d.values(d.shape()))


@generates("StringSplit", rounds=4)
def string_split(d: Sketch) -> None:
    x = d.among(d.shape(), ["a", "a b  c", " a,b ", "a,,b,c", "ab,ab c"])
    d.node(x, delimiter=d.maybe(",", " ", "ab"), maxsplit=d.maybe(1, 2), outputs=2)


@generates("StringNormalizer", rounds=4, without=["empty"], types=["object"])
def string_normalizer(d: Sketch) -> None:
    d.node(
        d.among([*d.pick([], [1]), *d.sizes(1)], ["a", "A", "Ab", "monday", "Monday"]),
        case_change_action=d.maybe("LOWER", "UPPER", "NONE"),
        is_case_sensitive=d.flag(),
        stopwords=d.maybe(["a"], ["monday", "A"]),
    )


@generates("TfIdfVectorizer", rounds=6, without=[*VALUES, "empty"])
def tf_idf_vectorizer(d: Sketch) -> None:
    is_text, longest = d.dtype.kind == "O", d.between(1, 3)
    tokens = ["a", "b", "é"] if is_text else [0, 7, -3]
    grams = [list(product(tokens, repeat=length)) for length in range(1, longest + 1)]
    grams = [[each[k] for k in d.shuffled(len(each))[: d.between(1, len(each))]] for each in grams]
    pool, count = [token for each in grams for gram in each for token in gram], sum(map(len, grams))
    d.node(
        d.among(d.shape(1, 2), tokens),
        mode=d.pick("TF", "IDF", "TFIDF"),
        min_gram_length=d.between(1, longest),
        max_gram_length=longest,
        max_skip_count=d.between(0, 2),
        ngram_counts=[sum(len(gram) for each in grams[:k] for gram in each) for k in range(longest)],
        ngram_indexes=d.pick(list(range(count)), d.shuffled(count)),
        weights=d.maybe(d.uniform([count], 0.5, 2, np.float32).tolist()),
        **{"pool_strings" if is_text else "pool_int64s": pool},
    )


@generates("RegexFullMatch", rounds=2)
def regex_full_match(d: Sketch) -> None:
    d.node(d.values(d.shape()), pattern=d.pick("a", "a.*", r"\w+", "(?i)a|b", r"[a-z ]*\d*"))


def _body(d: Sketch, text: str) -> onnx.GraphProto:
    """T stands for the case's type, at any shape."""
    name = onnx.TensorProto.DataType.Name(to_onnx(d.dtype)).lower()
    return onnx.parser.parse_graph("body " + text.replace("T ", f"{name}[] "))


@generates("If", types=_NUMBERS, without=VALUES)
def if_(d: Sketch) -> None:
    x = d.constant(d.values(d.shape()), "x")
    then_branch, else_branch = (_body(d, f"() => (T y) {{ y = {op}({x}, {x}) }}") for op in ("Add", "Mul"))
    d.node(d.values([], bool), then_branch=then_branch, else_branch=else_branch)


@generates("Loop", types=_NUMBERS, without=[*VALUES, "empty"], rounds=2)
def loop(d: Sketch) -> None:
    text = "go = Identity(on) next = Add(last, last) each = Sub(last, next)"
    body = _body(d, f"(int64 step, bool on, T last) => (bool go, T next, T each) {{ {text} }}")
    d.node(d.between(1, 4), d.maybe(d.among([], [True], bool)), d.values(d.shape()), body=body, outputs=2)


@generates("Scan", types=_NUMBERS, without=[*VALUES, "empty"], rounds=2, since=9)
def scan(d: Sketch) -> None:
    x = d.values(d.shape(2))
    axis = d.axis(x.ndim)
    d.node(
        d.values(x.take(0, axis).shape),
        x,
        body=_body(d, "(T last, T row) => (T next, T each) { next = Add(last, row) each = Mul(last, row) }"),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_output_axes=d.maybe([d.axis(x.ndim)]),
        scan_input_directions=d.maybe([0], [1]),
        scan_output_directions=d.maybe([0], [1]),
        outputs=2,
    )
