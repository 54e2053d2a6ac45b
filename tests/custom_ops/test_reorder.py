import ml_dtypes
import numpy as np
import pytest
from custom_op_support import assert_same, call, vectors
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcheck.custom_ops import reorder_check
from onnxcheck.custom_ops.layouts import parse_layout
from onnxcheck.custom_ops.reorder import reorder
from onnxcheck.custom_ops.reorder_check import Problem
from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import to_onnx

F32, S32, S8, U8, BF16 = map(np.dtype, ("f4", "i4", "i1", "u1", ml_dtypes.bfloat16))
TYPES = {"f32": F32, "s32": S32, "s8": S8, "u8": U8, "bf16": BF16}


@vectors("reorder", "reorder")
def test_vectors(case, arrays):
    source, right = arrays["src"].view(TYPES[case["src_dtype"]]), arrays["dst"].view(TYPES[case["dst_dtype"]])
    attributes = {key: case[key] for key in ("dims", "src_layout", "dst_layout", "scale_mask", "rounding")}
    attributes["to"] = to_onnx(right.dtype)
    got = reorder(source, arrays.get("scales"), **attributes)
    if case.get("library_quirk"):  # oneDNN never reaches the largest int32
        overflows = got == 2**31 - 1
        assert overflows.any() and set(right[overflows]) <= {2147483520, -(2**31)}
        right = np.where(overflows, got, right)
    assert_same(got, right)
    if BF16 not in (source.dtype, right.dtype):  # InferenceSession.run cannot carry it
        assert_same(call("Reorder", [source, arrays.get("scales")], [right.dtype], **attributes)[0], right)


@st.composite
def layouts(draw):
    blocks = draw(st.lists(st.tuples(st.integers(1, 4), st.sampled_from("goihw")), max_size=3))
    outer = [c.upper() if any(c == of for _, of in blocks) else c for c in draw(st.permutations("goihw"))]
    return "".join(outer) + "".join(f"{size}{of}" for size, of in blocks)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.integers(0, 5), min_size=5, max_size=5), layouts(), layouts())
def test_any_layouts_make_a_round_trip_and_pad_with_zeros(dims, first, second):
    x = buffer = np.arange(1, np.prod(dims) + 1, dtype=np.int32)
    for source, destination in [("goihw", first), (first, second), (second, "goihw")]:
        buffer = reorder(buffer, dims=dims, src_layout=source, dst_layout=destination)
        assert np.count_nonzero(buffer) == x.size
    assert_same(buffer, x)


def test_scales_along_two_axes_across_chunks():
    x, scales = np.ones(3 * 50_000 * 2, np.float32), np.float32([1, 2, 3, 4, 5, 6])
    y = reorder(x, scales, dims=[3, 50_000, 2], src_layout="acb", dst_layout="bac", scale_mask=0b101, to=2)
    assert (y.reshape(-1, 6) == scales).all()


@pytest.mark.parametrize("dtype", [S32, S8, U8])
def test_infinity_saturates_and_nan_is_zero(dtype):
    y = reorder(
        np.float32([np.inf, -np.inf, np.nan]), dims=[3], src_layout="x", dst_layout="x", to=to_onnx(dtype)
    )
    assert y.tolist() == [np.iinfo(dtype).max, np.iinfo(dtype).min, 0]


@pytest.mark.parametrize(
    "bad",
    [
        {"x": np.zeros(23, np.float32)},
        {"x": np.zeros(24, np.float64)},
        {"scales": np.ones(2, np.float32)},
        {"dims": [24]},
        {"dims": [1, 2, -3, -4]},
        {"dims": [0, 2**62, 2**62, 1]},
        {"scale_mask": 16},
        {"to": 11},
        {"rounding": "up"},
        *(
            {"dst_layout": name}
            for name in ("", "nchq", "nnhw", "nChw", "nchw8c", "nChw0c", "nChw999999999c")
        ),
    ],
)
def test_a_bad_argument_is_named(bad):
    good = {"x": np.zeros(24, np.float32), "dims": [1, 2, 3, 4], "src_layout": "nchw", "dst_layout": "nhwc"}
    with pytest.raises(InputError, match=f"`{next(iter(bad))}`"):
        reorder(**good | bad)


# Where the original's verdict comes from one of its defects.
CORRECTED = {
    "harness_mistrusted_hides_failure": "FAILED",
    "harness_s32_blind_above_2_24": "FAILED",
    "harness_f32_clamp_false_failure": "PASSED",
}


@vectors("reorder", "harness")
def test_harness_vectors(case, arrays):
    source, destination = (
        (case["src_layout"], TYPES[case["src_dtype"]]),
        (case["dst_layout"], TYPES[case["dst_dtype"]]),
    )
    problem = Problem(tuple(case["dims"]), *source, *destination, rounding=case["rounding"])
    scales = arrays["scales"].reshape(-1, *[1] * (len(problem.dims) - 1))
    actual = parse_layout(problem.dst_layout, problem.dims).pack(arrays["actual"])
    outcome = reorder_check.judge(problem, arrays["stimulus"], scales, actual)
    assert outcome.state == CORRECTED.get(case["name"], case["state"])
    if case["actual_corrupted"]:
        assert outcome.mismatches.count == case["mismatches"]


def kernel_for(problem, **changes):
    attributes = {
        key: getattr(problem, key) for key in ("dims", "src_layout", "dst_layout", "scale_mask", "rounding")
    }
    return lambda x, scales: reorder(x, scales, to=to_onnx(problem.dst_type), **attributes | changes)


@pytest.mark.parametrize("source", TYPES.values(), ids=TYPES)
@pytest.mark.parametrize("destination", TYPES.values(), ids=TYPES)
def test_the_stimulus_is_trusted_across_the_stock_sweep(source, destination):
    for power in range(-3, 4):
        for mask in (0, 2):
            problem = Problem((2, 20, 5, 5), "nchw", source, "nChw8c", destination, 2.0**power, mask)
            assert reorder_check.check(problem, kernel_for(problem)) == ("PASSED", "", None)


PROBLEM = Problem((2, 20, 7, 7), "nchw", F32, "nChw8c", S8, 0.5, 2)
RIGHT = kernel_for(PROBLEM)


@pytest.mark.parametrize(
    "faulty",
    [
        pytest.param(lambda x, s: RIGHT(x, s[[1, 0, *range(2, 20)]]), id="two scales swapped"),
        pytest.param(lambda x, s: RIGHT(np.roll(x, 7), s), id="displaced by 7"),
        pytest.param(lambda x, s: RIGHT(x * np.float32(1 + 2**-23), s), id="ties away from zero"),
        pytest.param(lambda x, s: np.append(RIGHT(x, s)[:-1], np.int8(1)), id="dirty padding"),
        pytest.param(lambda x, s: RIGHT(x, s)[:-1], id="short"),
        pytest.param(kernel_for(PROBLEM, rounding="down"), id="rounds down"),
        pytest.param(kernel_for(PROBLEM, dst_layout="nCwh8c"), id="another layout"),
    ],
)
def test_faults_that_the_original_could_miss_fail(faulty):
    assert reorder_check.check(PROBLEM, faulty).state == "FAILED"


def test_the_stimulus_reaches_255():
    problem = PROBLEM._replace(src_type=U8)
    assert reorder_check.stimulus(problem, reorder_check.make_scales(problem)).max() == 255
