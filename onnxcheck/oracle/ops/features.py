"""The ops of ai.onnx.ml that prepare features or present results: scalers, encoders and maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.maps import Table
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import freed, moved, require, stepped
from onnxcheck.oracle.forest import ML
from onnxcheck.oracle.ops.cast import converted
from onnxcheck.oracle.ops.elementwise import div, mul, number, sub
from onnxcheck.oracle.ops.logic import equal, where
from onnxcheck.oracle.ops.reductions import reduce_l1, reduce_l2, reduce_max
from onnxcheck.oracle.ops.scores import FLOAT, as_rows, in_float, listed, side_by_side
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel

_INT64 = np.dtype(np.int64)
_NORMS = {"MAX": reduce_max, "L1": reduce_l1, "L2": reduce_l2}


@kernel("Scaler", domain=ML)
def scaler(x: Interval, *, offset: Sequence[float] = (), scale: Sequence[float] = ()) -> Interval:
    require(len(offset) == len(scale), "offset and scale differ in length")
    current().fused = True  # the scale may be folded into the offset
    x = in_float(x)
    return mul(sub(x, _by_feature(offset, x)), _by_feature(scale, x))


@kernel("Normalizer", domain=ML)
def normalizer(x: Interval, *, norm: str = "MAX") -> Interval:
    require(norm in _NORMS, f"{norm} is not a norm")
    require(x.ndim in (1, 2), "Normalizer takes a vector or a matrix")
    x = in_float(x)
    divisor = _NORMS[norm](x, (x.ndim - 1,))
    result = div(x, divisor)
    if norm == "L2":  # as the root of each square's share, which can underflow
        result = result.widened(np.where(result.value == 0, 0, np.sqrt(np.finfo(FLOAT).smallest_normal)))
    return where(equal(divisor, number(0, x)), x, result)


@kernel("Binarizer", domain=ML)
def binarizer(x: Interval, *, threshold: float = 0.0) -> Interval:
    if x.is_float and np.isnan(x.value).any():
        raise Unspecified("the spec does not say what Binarizer makes of NaN, which scikit-learn's refuses")
    return stepped(lambda v: v > threshold, x)


@kernel("Imputer", domain=ML)
def imputer(
    x: Interval,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Interval:
    imputed = _by_feature(imputed_value_floats if x.is_float else imputed_value_int64s, x)
    replaced = replaced_value_float if x.is_float else replaced_value_int64
    is_missing = (
        freed(Interval.of(np.isnan(x.value)), x.free) if np.isnan(replaced) else equal(x, number(replaced, x))
    )
    return where(is_missing, imputed, x)


@kernel("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Interval, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Interval:
    categories = _distinct(listed(cats_int64s, cats_strings))
    require((x.dtype == object) == (categories.dtype == object), "the categories are of another type")
    x = moved(lambda v: v[..., None], x if x.dtype == object else converted(x, _INT64))
    is_hot, may_be_hot = x.value == categories, (x.lo <= categories) & (categories <= x.hi)
    if not zeros and not x.is_exact:
        raise Unspecified("whether a value is among the categories depends on how it becomes an integer")
    require(zeros or is_hot.any(-1).all(), "a value is not among the categories")
    return Interval.between(is_hot, is_hot & (x.lo == x.hi), may_be_hot, FLOAT)


@kernel("CategoryMapper", domain=ML)
def category_mapper(
    x: Interval,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Interval:
    integers, strings = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if x.dtype == object:
        return _looked_up(x, _distinct(strings), Interval.of(integers), default_int64)
    return _looked_up(x, _distinct(integers), Interval.of(strings), default_string)


@kernel("LabelEncoder", domain=ML, attributes=["default_int64", "default_string"])
def label_encoder_by_position(x: Interval, *, classes_strings: Sequence[str], **defaults: Any) -> Interval:
    return category_mapper(
        x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults
    )


@kernel("LabelEncoder", domain=ML, since=2)
def label_encoder(
    x: Interval,
    *,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Interval | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Interval | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Interval | None = None,
    opset: int,
) -> Interval:
    keys = _one_of(keys_tensor, keys_floats, keys_int64s, keys_strings).value
    values = _one_of(values_tensor, values_floats, values_int64s, values_strings)
    default = (
        default_float if values.is_float else default_string if values.dtype == object else default_int64
    )
    keys = keys if opset >= 4 else _distinct(keys)
    return _looked_up(x, keys, values, default if default_tensor is None else default_tensor.value.item())


@kernel("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Interval, indices: Interval) -> Interval:
    """Every runtime gives a matrix for a vector, and exporters rely on that."""
    if not indices.size:
        raise Unspecified("the spec does not say what ArrayFeatureExtractor selects without indices")
    require(
        x.ndim and ((indices.value >= 0) & (indices.value < x.shape[-1])).all(), "an index is out of range"
    )
    x, indices = moved(np.atleast_2d, x), moved(np.ravel, indices)
    chosen = moved(lambda v: v[..., indices.value], x)
    if indices.is_exact:
        return chosen
    lo, hi = chosen.lo.copy(), chosen.hi.copy()  # as after an ArgMax of scores that nearly tie
    for place in np.flatnonzero(indices.lo < indices.hi):
        reach = slice(max(indices.lo[place], 0), int(indices.hi[place]) + 1)
        lo[..., place], hi[..., place] = x.lo[..., reach].min(-1), x.hi[..., reach].max(-1)
    return Interval.between(chosen.value, lo, hi, x.dtype)


@kernel("FeatureVectorizer", domain=ML)
def feature_vectorizer(*xs: Interval, inputdimensions: Sequence[int] = ()) -> Interval:
    parts = [in_float(as_rows(x)) for x in xs]
    if list(inputdimensions) != [part.shape[1] for part in parts]:
        raise Unspecified("the spec does not say what becomes of an input that has not its stated size")
    require(len({part.shape[0] for part in parts}) == 1, "the inputs differ in their number of rows")
    return side_by_side(*parts)


@kernel("ZipMap", domain=ML)
def zip_map(
    x: Interval, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Table[Interval] | list[Any]:
    keys, rows = _distinct(listed(classlabels_int64s, classlabels_strings)), as_rows(x)
    require(rows.shape[1] == keys.size, f"there are {keys.size} keys for {rows.shape[1]} columns")
    order = np.argsort(keys)
    return Table(tuple(keys[order].tolist()), moved(lambda v: v[:, order], rows)) if rows.shape[0] else []


@kernel("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Table[Interval], *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Interval:
    """As scikit-learn's does, it gives a matrix of one row, and passes over keys that it does not know."""
    return _spread(x, listed(int64_vocabulary, string_vocabulary).tolist())


@kernel("CastMap", domain=ML)
def cast_map(
    x: Table[Interval], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Interval:
    types: dict[str, np.dtype[Any]] = {"TO_FLOAT": FLOAT, "TO_INT64": _INT64, "TO_STRING": np.dtype(object)}
    require(cast_to in types and map_form in ("DENSE", "SPARSE"), f"{cast_to} or {map_form} is not known")
    if map_form == "DENSE":
        return _spread(Table(x.keys, converted(x.cells, types[cast_to])), x.keys)
    require(all(0 <= key < max_map for key in x.keys), "a key is not from 0 to max_map - 1")
    if cast_to == "TO_STRING":
        raise NoOracle("runtimes differ in the text that fills the gaps")
    return _spread(Table(x.keys, converted(x.cells, types[cast_to])), range(max_map))


def _spread(x: Table[Interval], keys: Sequence[Any]) -> Interval:
    """A row with the value of each of these keys, and zero where the map lacks it."""
    places = {key: place for place, key in enumerate(x.keys)}
    chosen = [places.get(key, -1) for key in keys]
    return moved(lambda v: np.append(v, "" if v.dtype == object else 0)[None, chosen], x.cells)


def _by_feature(values: Sequence[float], x: Interval) -> Interval:
    require(
        len(values) == 1 or x.shape[-1:] == (len(values),), "there must be one value, or one for each feature"
    )
    return Interval.of(values[0] if len(values) == 1 else values, x.dtype)


def _one_of(tensor: Interval | None, *lists: Sequence[Any]) -> Interval:
    """The keys or the values of a LabelEncoder, from a tensor or a list of floats, integers or strings."""
    given = [Interval.of(np.array(each, kind)) for each, kind in zip(lists, "fqO", strict=True) if each]
    given += [tensor] if tensor else []
    require(len(given) == 1, "keys and values must each be given once")
    return given[0]


def _distinct(keys: Array) -> Array:
    if len(set(keys.tolist())) < keys.size:
        raise Unspecified("the spec does not say which of two equal keys counts")
    return keys


def _looked_up(x: Interval, keys: Array, values: Interval, default: Any) -> Interval:
    """Replaces each element by the value of its key. NaN matches NaN, and the last of equal keys counts."""
    require(keys.shape == values.shape, "keys and values differ in number")
    require((x.dtype == object) == (keys.dtype == object), "the keys are of another type")
    table = np.append(values.value, np.array([default], values.value.dtype))
    places = {key if key == key else None: place for place, key in enumerate(keys.tolist())}
    found = [places.get(key if key == key else None, -1) for key in x.value.ravel().tolist()]
    value = table[found].reshape(x.shape)
    if x.is_exact:
        return Interval.of(value, values.dtype)
    current().straddled = True
    lo, hi = value.copy(), value.copy()
    for place in np.flatnonzero(x.lo < x.hi):
        options = table[np.append((x.lo.flat[place] <= keys) & (keys <= x.hi.flat[place]), True)]
        lo.flat[place], hi.flat[place] = options.min(), options.max()
    return Interval.between(value, lo, hi, values.dtype)
