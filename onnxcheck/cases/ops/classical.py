"""The ops of ai.onnx.ml but its trees: linear models, SVMs, scalers, encoders and maps."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxcheck.cases.generators import generates
from onnxcheck.cases.ops.movement import VALUES
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import Array
from onnxcheck.oracle.ops.scores import TRANSFORMS

_WORDS = ["pear", "apple", "", "Fig", "a b", "é"]
_INTEGERS = [7, 0, -3, 1, 2**40, 2]


def batch(d: Sketch) -> Array:
    """Rows of features. There may be no rows, but there are always features."""
    return d.values(d.sizes(2, may_be_empty=1))


def weights(d: Sketch, count: int, low: float = -1, high: float = 1) -> list[float]:
    return d.uniform([count], low, high, np.float32).tolist()


def labels(d: Sketch, count: int, name: str) -> dict[str, Any]:
    """The attribute that has a classifier's labels, in no order. `name` is that for integers."""
    is_text = d.chance()
    d.result_types = [object if is_text else np.int64, np.float32]
    return {"classlabels_strings" if is_text else name: _keys(d, count, is_text=is_text)}


def _keys(d: Sketch, count: int, *, is_text: bool) -> list[Any]:
    pool: list[Any] = (
        [*_WORDS, *(f"w{x}" for x in range(count))] if is_text else [*_INTEGERS, *range(8, count + 8)]
    )
    return [pool[index] for index in d.shuffled(max(count, len(_WORDS)))[:count]]


def _to_float(d: Sketch, *inputs: Any, **attributes: Any) -> None:
    d.result_types = [np.float32]
    d.node(*inputs, **attributes)


@generates("ai.onnx.ml.LinearRegressor", rounds=3)
def linear_regressor(d: Sketch) -> None:
    x, targets = batch(d), d.maybe(1, 2, 3)
    count = targets or 1
    _to_float(
        d,
        x,
        coefficients=weights(d, count * x.shape[1]),
        intercepts=d.maybe(weights(d, count)),
        targets=targets,
        post_transform=d.maybe(*TRANSFORMS) if count > 1 else d.maybe("NONE", "LOGISTIC"),
    )


@generates("ai.onnx.ml.LinearClassifier", rounds=4)
def linear_classifier(d: Sketch) -> None:
    x, classes = batch(d), d.between(2, 5)
    scores = d.pick(1, 2) if classes == 2 else classes
    d.node(
        x,
        coefficients=weights(d, scores * x.shape[1]),
        intercepts=weights(d, scores),
        multi_class=d.flag(),
        post_transform=d.maybe(*TRANSFORMS) if scores > 1 else d.maybe("NONE", "LOGISTIC"),
        outputs=2,
        **labels(d, classes, "classlabels_ints"),
    )


def _machine(d: Sketch, vectors: int, features: int) -> dict[str, Any]:
    return {
        "support_vectors": weights(d, vectors * features, -2, 2),
        "kernel_type": d.maybe("LINEAR", "POLY", "RBF", "RBF", "SIGMOID"),
        "kernel_params": [d.pick(0.1, 0.5) / features, d.pick(0.0, 0.7), d.pick(1.0, 2.0, 3.0, 4.0)],
    }


@generates("ai.onnx.ml.SVMRegressor", rounds=4)
def svm_regressor(d: Sketch) -> None:
    x, vectors = batch(d), d.pick(0, 1, 3, 9, 20)
    machine = _machine(d, vectors, x.shape[1]) if vectors else {"kernel_params": [0.0] * 3}
    _to_float(
        d,
        x,
        coefficients=weights(d, vectors or x.shape[1]),
        rho=weights(d, 1),
        n_supports=vectors,
        one_class=d.maybe(0, 0, 1),
        post_transform=d.maybe("NONE", "NONE", "LOGISTIC"),
        **machine,
    )


@generates("ai.onnx.ml.SVMClassifier", rounds=6)
def svm_classifier(d: Sketch) -> None:
    x, counts, has_probabilities = batch(d), d.several(d.between(2, 5), 1, 4), d.chance()
    pairs = len(counts) * (len(counts) - 1) // 2
    d.node(
        x,
        coefficients=weights(d, (len(counts) - 1) * sum(counts)),
        vectors_per_class=counts,
        rho=weights(d, pairs),
        prob_a=weights(d, pairs, -4, -0.5) if has_probabilities else None,
        prob_b=weights(d, pairs) if has_probabilities else None,
        post_transform=d.maybe(*TRANSFORMS) if pairs > 1 else d.maybe("NONE", "LOGISTIC"),
        outputs=2,
        **_machine(d, sum(counts), x.shape[1]),
        **labels(d, len(counts), "classlabels_ints"),
    )


@generates("ai.onnx.ml.Scaler", rounds=2)
def scaler(d: Sketch) -> None:
    x = batch(d)
    count = d.pick(1, x.shape[1])
    _to_float(d, x, offset=weights(d, count), scale=weights(d, count, -3, 3))


@generates("ai.onnx.ml.Normalizer", rounds=4)
def normalizer(d: Sketch) -> None:
    x = batch(d)
    x[d.uniform(x.shape[:1], 0, 1, float) < 0.2] = 0
    _to_float(d, x[0] if len(x) and d.chance(0.2) else x, norm=d.pick("MAX", "L1", "L2"))


@generates("ai.onnx.ml.Binarizer", rounds=2)
def binarizer(d: Sketch) -> None:
    x = d.values(d.shape())
    d.node(np.where(x == x, x, np.ones_like(x)), threshold=d.maybe(0.5, -1.0, 2.0))


@generates("ai.onnx.ml.Imputer", rounds=3)
def imputer(d: Sketch) -> None:
    x, is_float = batch(d), d.dtype.kind == "f"
    missing = d.pick(np.nan, np.nan, 0.0, -1.0) if is_float else d.pick(0, -1)
    x[d.uniform(x.shape, 0, 1, float) < 0.4] = missing
    imputed = d.uniform([d.pick(1, x.shape[1])], 10, 20, np.float32 if is_float else np.int64).tolist()
    kind = "float" if is_float else "int64"
    d.node(x, **{f"imputed_value_{kind}s": imputed, f"replaced_value_{kind}": missing})


@generates("ai.onnx.ml.OneHotEncoder", rounds=2, without=VALUES)
def one_hot_encoder(d: Sketch) -> None:
    is_text, zeros = d.dtype.kind == "O", d.flag()
    known: list[Any] = _keys(d, 4, is_text=True) if is_text else [3, 0, -2, 5]
    options = known if zeros == 0 else [*known, "other" if is_text else 4]
    options = [*options, 3.75, -2.5] if d.dtype.kind == "f" else options
    categories = {"cats_strings" if is_text else "cats_int64s": known}
    _to_float(d, d.among(d.shape(1, 3), options), zeros=zeros, **categories)


@generates("ai.onnx.ml.CategoryMapper", rounds=2, without=VALUES)
def category_mapper(d: Sketch) -> None:
    is_text = d.dtype.kind == "O"
    d.result_types = [np.int64 if is_text else object]
    d.node(
        d.among(d.shape(), _WORDS if is_text else _INTEGERS),
        cats_strings=_keys(d, 4, is_text=True),
        cats_int64s=_keys(d, 4, is_text=False),
        **({"default_int64": d.maybe(99)} if is_text else {"default_string": d.maybe("none")}),
    )


@generates("ai.onnx.ml.LabelEncoder", rounds=4, without=VALUES)
def label_encoder(d: Sketch) -> None:
    target = d.type_for("T2") if d.opset > 1 else np.dtype(np.int64 if d.dtype.kind == "O" else object)
    pools: dict[str, list[Any]] = {
        "O": _WORDS,
        "f": [0.5, 2, -1.25, np.nan, 1e9, 7],
        "i": [3, 0, -3, 1, 900, 2],
    }
    keys, values = ([pools[x.kind][index] for index in d.shuffled(6)] for x in (d.dtype, target))
    if d.opset >= 4 and d.chance(0.2):
        keys[3] = keys[0]  # the last counts
    attributes: dict[str, Any] = {"classes_strings": _WORDS[:4]}
    if d.opset > 1:
        attributes = _typed(d, "keys", keys[:4], d.dtype) | _typed(d, "values", values[:4], target)
    if "values_tensor" in attributes:
        attributes["default_tensor"] = d.maybe(numpy_helper.from_array(np.array(values[-1:], target)))
    else:
        default = np.array(values[-1], target).item()
        attributes[f"default_{_KINDS[target.name]}"] = d.maybe(default)
    d.result_types = [target]
    d.node(d.among(d.shape(), pools[d.dtype.kind]), **attributes)


_KINDS = {"float32": "float", "int64": "int64", "object": "string"}  # as the names of attributes have them


def _typed(d: Sketch, name: str, items: list[Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    array = np.array(items, dtype)
    if dtype.name not in _KINDS or (d.opset >= 4 and d.chance()):
        return {f"{name}_tensor": numpy_helper.from_array(array)}
    return {f"{name}_{_KINDS[dtype.name]}s": array.tolist()}


@generates("ai.onnx.ml.ArrayFeatureExtractor", rounds=2, without=VALUES)
def array_feature_extractor(d: Sketch) -> None:
    rank = d.between(2, 3)
    x = d.values(d.sizes(rank, may_be_empty=rank - 1))
    d.node(x, d.uniform(d.several(d.between(1, 2), 1, 3), 0, x.shape[-1] - 1, np.int64))


@generates("ai.onnx.ml.FeatureVectorizer", rounds=2)
def feature_vectorizer(d: Sketch) -> None:
    first = batch(d)
    parts = [first, *(d.values([len(first), size]) for size in d.several(d.between(0, 2), 1, 3))]
    _to_float(d, *parts, inputdimensions=[part.shape[1] for part in parts])


@generates("ai.onnx.ml.ZipMap", rounds=3, types=["float32"])
def zip_map(d: Sketch) -> None:
    x = batch(d)
    d.node(x[0] if len(x) and d.chance(0.2) else x, **labels(d, x.shape[1], "classlabels_int64s"))


# ONNX Runtime's Python API feeds only maps of float32.
@generates("ai.onnx.ml.DictVectorizer", rounds=3, types=["float32"], without=["empty"])
def dict_vectorizer(d: Sketch) -> None:
    is_text, [size] = d.chance(), d.sizes(1)
    known = _keys(d, size, is_text=is_text)
    keys = [known[index] for index in d.shuffled(size)[: d.between(1, size)]]
    vocabulary = {"string_vocabulary" if is_text else "int64_vocabulary": known}
    d.node(dict(zip(keys, d.values([len(keys)]).tolist(), strict=True)), **vocabulary)


@generates("ai.onnx.ml.CastMap", rounds=3, types=["float32"], without=["empty"])
def cast_map(d: Sketch) -> None:
    [size], to_integers = d.sizes(1), d.chance(0.3)
    keys = d.shuffled(size)[: d.between(1, size)]
    d.result_types = [np.int64 if to_integers else np.float32]
    d.node(
        dict(zip(keys, d.values([len(keys)]).tolist(), strict=True)),
        cast_to="TO_INT64" if to_integers else "TO_FLOAT",
        map_form=d.pick("DENSE", "SPARSE"),
        max_map=size,
    )
