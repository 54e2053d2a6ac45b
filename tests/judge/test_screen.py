"""What the screen passes, the oracle passes too.

Each random region gets faults of several shapes. Each fault is made as large as the screen lets through, and
that worst case goes to the oracle.
"""

import numpy as np
import pytest
from judged_regions import Case, normal

from onnxcheck.judge.noise import Errors
from onnxcheck.judge.screen import passes_screen
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle import slicing

ROWS, WIDTH = 12, 16
NORM = """{y}m = ReduceMean({x}, last) {y}d = Sub({x}, {y}m) {y}q = Mul({y}d, {y}d) {y}v = ReduceMean({y}q, last)
    {y}e = Add({y}v, tiny) {y}r = Sqrt({y}e) {y} = Div({y}d, {y}r)"""
#: Each makes a tensor {y} of ROWS x WIDTH from the inputs.
SOURCES = [
    "{y} = MatMul(long, w)",
    "{y} = Gemm(long, w, by_column)",
    "{y} = Identity(x)",
    "{y}c = Conv <pads = [1, 1]> (signal, filters) {y} = Squeeze({y}c, first)",
    """{y}c = Conv <pads = [1, 1]> (signal, filters)
       {y}n = BatchNormalization({y}c, gain, shift, mean, variance) {y} = Squeeze({y}n, first)""",
]
#: Each makes {y} from {x}. The screen has rules for most, and must not be fooled by the others.
STEPS = [
    *(f"{{y}} = {op}({{x}}, {other})" for op in ("Add", "Sub", "Mul", "Div") for other in ("x", "by_column")),
    *(
        f"{{y}} = {op}({{x}})"
        for op in ("Relu", "LeakyRelu", "Erf", "Gelu", "Sigmoid", "Tanh", "Softmax", "Neg")
    ),
    "{y} = Add({x}, mask)",
    "{y} = Clip({x}, tiny, one)",
    "{y}a = Abs({x}) {y} = Sqrt({y}a)",
    "{y}t = Tanh({x}) {y} = Exp({y}t)",
    "{y}s = Sigmoid({x}) {y} = Mul({x}, {y}s)",
    "{y}s = ReduceSum({x}, last) {y} = Add({y}s, x)",
    "{y}t = Transpose({x}) {y} = Transpose({y}t)",
    "{y}p = MatMul(long, w) {y} = Add({x}, {y}p)",
    "{y} = LayerNormalization({x}, by_column, by_column)",
    NORM,
]
ENDINGS = [
    "yt = Identity({x}) ya = Add({x}, stack) y = Add(ya, yt)",
    "y = ReduceMean({x}, last)",
    "yu = Unsqueeze({x}, first) y = GlobalAveragePool(yu)",
    """yu = Unsqueeze({x}, first) yc = Conv(yu, mixing)
       yn = BatchNormalization(yc, gain, shift, mean, variance) y = Relu(yn)""",
]


def random_case(rng):
    dtype = np.float32
    terms = int(rng.choice([1, 3, 16, 100, 700]))

    def tensor(*shape):
        """Rows and columns may differ in size by many orders, and values may have one sign or be sparse."""
        values = rng.normal(size=shape) * 10 ** rng.uniform(-2, 1)
        for axis, size in enumerate(shape):
            if rng.random() < 0.3:
                values *= 10 ** rng.uniform(-5, 0, (size, *[1] * (len(shape) - axis - 1)))
        kind = rng.choice(["plain", "plain", "positive", "sparse"])
        return np.asarray(
            {"positive": np.abs(values), "sparse": values * (rng.random(shape) < 0.3)}.get(kind, values),
            dtype,
        )

    inputs = {
        "x": tensor(ROWS, WIDTH),
        "stack": tensor(2, ROWS, WIDTH),
        "by_column": tensor(WIDTH),
        "long": tensor(ROWS, terms),
        "w": tensor(terms, WIDTH),
        "signal": tensor(1, terms, WIDTH),
        "filters": tensor(ROWS, terms, 3),
        "mixing": tensor(ROWS, ROWS, 1),
        **{name: tensor(ROWS) for name in ("gain", "shift", "mean")},
        "variance": np.abs(tensor(ROWS)),
        "mask": np.where(rng.random(WIDTH) < 0.5, 0, rng.choice([-1e4, -np.inf])).astype(dtype),
        **{name: np.array(x, dtype) for name, x in (("tiny", 1e-5), ("one", 1))},
        **{name: np.array([axis]) for name, axis in (("first", 0), ("last", -1))},
    }
    parts = [rng.choice(SOURCES), *rng.choice(STEPS, rng.integers(0, 4))]
    parts += [rng.choice(ENDINGS)] * (rng.random() < 0.2)
    names = [*(f"t{i}" for i in range(len(parts) - 1)), "y"]
    body = " ".join(part.format(x=f"t{i - 1}", y=names[i]) for i, part in enumerate(parts))
    return Case(body, **{name: x for name, x in inputs.items() if name in body})


def faults(rng, right):
    """Yields directions in which a result can be wrong."""
    values = np.nan_to_num(right.astype(np.float64), posinf=0, neginf=0)
    size, places = np.abs(values), np.arange(values.size).reshape(values.shape)
    typical = np.median(size[size > 0]) if size.any() else 1
    yield values
    yield np.full(values.shape, typical)
    yield values * rng.normal(size=values.shape)
    yield typical * rng.choice([-1, 1], values.shape)
    yield -values * (size < np.quantile(size, 0.1))  # small results are flushed
    yield values * (places % values.shape[-1] == 0)
    for place in (size.argmin(), size.argmax(), *rng.integers(values.size, size=2)):
        yield typical * rng.choice([-1, 1]) * (places == place)


def screened(case, expected, actual):
    return passes_screen(case.region, case.inputs, case.region.outputs[0], expected, actual)


def worst_that_passes(case, right, direction):
    """Bisects the size of a fault. Returns None if the screen lets no change through."""
    low, high, worst = -14.0, 2.0, None
    for _ in range(9):
        middle = (low + high) / 2
        damaged = (right + 10**middle * direction).astype(right.dtype)
        if np.array_equal(damaged, right, equal_nan=True):
            low = middle
        elif screened(case, right, damaged):
            low, worst = middle, damaged
        else:
            high = middle
    return worst


def counterexamples(seeds):
    """Returns those, and the number of damaged results that the screen passed."""
    found, passed = [], 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        case = random_case(rng)
        right = case.run()
        if case.judge(right, screen=False).status != "pass":
            continue  # a fault that both sides share is hidden by equal results too
        for number, direction in enumerate(faults(rng, right)):
            damaged = worst_that_passes(case, right, direction)
            passed += damaged is not None
            if (
                damaged is not None
                and (judgement := case.judge(damaged, right, screen=False)).status != "pass"
            ):
                found.append((seed, number, judgement.symptom or judgement.reason))
    return found, passed


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_what_the_screen_passes_the_oracle_passes(first):
    found, passed = counterexamples(range(first, first + 40))
    assert found == []
    assert passed > 150


@pytest.mark.parametrize(("dtype", "low"), [(np.float32, -15), (np.float16, -7)])
def test_small_results_that_are_flushed_to_zero_are_found(dtype, low):
    x = np.where(np.arange(4096) % 20, normal(4096), low).astype(dtype)
    case = Case("y = Exp(x)", x=x)
    judgement = case.judge(np.where(x == low, 0, case.run()).astype(dtype))
    assert (judgement.symptom.wrong_side, judgement.symptom.message) == (
        "candidate",
        "205 of 4,096 elements are out of bounds",
    )


def test_a_small_row_of_a_product_is_held_to_its_own_size():
    x = normal(32, 256)
    x[5] *= 1e-7
    case = Case("y = MatMul(x, w)", x=x, w=normal(256, 64))
    damaged = case.run()
    damaged[5] *= 2
    assert case.judge(damaged).symptom.worst.index[0] == 5


@pytest.mark.parametrize("slice_elements", [slicing.SLICE_ELEMENTS, 1000])
def test_a_healthy_fusion_is_spared_the_oracle_and_a_wrong_element_is_not(monkeypatch, slice_elements):
    monkeypatch.setattr(slicing, "SLICE_ELEMENTS", slice_elements)
    x, w, bias = normal(48, 384), normal(384, 64, scale=0.05), normal(64)
    case = Case("p = MatMul(x, w) a = Add(p, bias) y = Relu(a)", x=x, w=w, bias=bias)
    fused = np.maximum(x.astype(np.float64) @ w + bias, 0).astype(np.float32)
    assert not np.array_equal(case.run(), fused)
    assert screened(case, case.run(), fused)
    fused[-1, -1] += 1e-3
    assert not screened(case, case.run(), fused)


@pytest.mark.parametrize("seed", range(8))
def test_the_first_draws_pass_only_what_all_draws_pass(seed):
    rng = np.random.default_rng(seed)
    right = Interval.around(rng.normal(size=40), 1e-3, np.float32)
    draws = [Interval.of(right.value + 10 ** rng.uniform(-6, -4) * rng.normal(size=40)) for _ in range(6)]
    got, skipped = right.value + 1e-5 * rng.normal(size=40), np.zeros(40, bool)
    excess = Errors.of(got, right, draws, skipped).excess
    assert all(
        0 < excess <= Errors.of(got, right, draws[:count], skipped).most_excess(6) for count in range(1, 7)
    )
