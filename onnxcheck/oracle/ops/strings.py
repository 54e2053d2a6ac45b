"""Ops on text, as far as their results depend on neither a locale nor a dialect of regular expressions."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import broadcast_shape, exact, require
from onnxcheck.oracle.ops.elementwise import mul
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel


def _ascii(x: Interval) -> list[str]:
    if not all(text.isascii() for text in x.value.flat):
        raise NoOracle("case and character classes beyond ASCII depend on the runtime")
    return list(x.value.flat)


@kernel("StringConcat")
def string_concat(a: Interval, b: Interval) -> Interval:
    broadcast_shape(a.shape, b.shape)
    return Interval.of(np.asarray(a.value + b.value, object))


@kernel("StringSplit")
def string_split(x: Interval, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Interval, Interval]:
    if delimiter and "" in x.value:
        raise Unspecified("the spec does not say whether an empty string has one part or none")
    rows = [(text if delimiter else text.strip()).split(delimiter or None, maxsplit) for text in x.value.flat]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object).reshape(*x.shape, width)
    return Interval.of(parts), Interval.of(np.reshape([len(row) for row in rows], x.shape), np.int64)


@kernel("StringNormalizer")
def string_normalizer(
    x: Interval,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: list[str] | None = None,
) -> Interval:
    require(x.ndim and x.shape[:-1] in ((), (1,)), "StringNormalizer needs one row of strings")
    fold = str if is_case_sensitive else str.lower
    change = {"NONE": str.__str__, "LOWER": str.lower, "UPPER": str.upper}[case_change_action]
    stop = {fold(word) for word in stopwords or ()}
    kept = [change(text) for text in _ascii(x) if fold(text) not in stop] or [""]
    return Interval.of(np.array(kept, object).reshape(*x.shape[:-1], -1))


@kernel("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Interval,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Interval:
    require(x.ndim in (1, 2), "TfIdfVectorizer needs one row of tokens, or several")
    pool = pool_int64s or pool_strings
    grams = [
        tuple(pool[at : at + length])
        for length, (start, stop) in enumerate(pairwise([*ngram_counts, len(pool)]), 1)
        for at in range(start, stop, length)
    ]
    if not len(set(grams)) == len(grams) == len(set(ngram_indexes)):
        raise Unspecified("the spec does not say how n-grams share a place in the result")
    counts = np.zeros((*x.shape[:-1], max(ngram_indexes) + 1), np.float32)
    for row in np.ndindex(x.shape[:-1]):
        tokens = exact(x)[row].tolist()
        found = Counter(
            tuple(tokens[at : at + length * step : step])
            for length in range(min_gram_length, max_gram_length + 1)
            for step in range(1, 2 + max_skip_count * (length > 1))
            for at in range(len(tokens) - (length - 1) * step)
        )
        counts[row][list(ngram_indexes)] = [found[gram] for gram in grams]
    factors = np.ones(counts.shape[-1], np.float32)
    factors[list(ngram_indexes)] = weights if weights and mode != "TF" else 1
    return mul(Interval.of(np.minimum(counts, 1) if mode == "IDF" else counts), Interval.of(factors))


@kernel("RegexFullMatch")
def regex_full_match(x: Interval, *, pattern: str) -> Interval:
    if re.search(r"\[:|\{,|\\[pPQCz]", pattern):
        raise NoOracle("RE2 and Python read this pattern differently")
    return Interval.of(np.reshape([bool(re.fullmatch(pattern, text)) for text in _ascii(x)], x.shape), bool)
