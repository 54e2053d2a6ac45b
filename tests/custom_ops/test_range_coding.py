import tracemalloc

import numpy as np
import pytest
from custom_op_support import assert_same, call, vectors
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcheck.custom_ops import range_coding
from onnxcheck.custom_ops.range_coding import cdf_from_probabilities, range_decode, range_encode
from onnxcheck.errors import InputError


@pytest.fixture(params=["python", "numba"])
def loops(request, monkeypatch):
    if request.param == "numba":
        pytest.importorskip("numba")
    monkeypatch.setattr(range_coding, "COMPILE_FROM", 0 if request.param == "numba" else np.inf)


@vectors("range_coding", "roundtrip", "decode")
def test_vectors(case, arrays, loops):
    data, cdf, precision = arrays["data"], arrays["cdf"], case["precision"]
    for ending, key in [("classic", "encoded"), ("short", "encoded_short")]:
        if case["kind"] == "roundtrip":
            assert_same(
                call("RangeEncode", [data, cdf], ["u1"], precision=precision, ending=ending)[0], arrays[key]
            )
        if key in arrays:
            assert_same(
                call("RangeDecode", [arrays[key], np.int32(data.shape), cdf], ["i2"], precision=precision)[0],
                data,
            )


@vectors("range_coding", "invalid")
def test_invalid_vectors(case, arrays, loops):
    def code():
        if case["op"] == "encode":
            return range_encode(arrays["data"], arrays["cdf"], precision=case["precision"])
        return range_decode(
            arrays["encoded"], np.int64(case["shape"]), arrays["cdf"], precision=case["precision"]
        )

    if case["name"] == "invalid_seven_runs":  # the original's limit on broadcast patterns is not reproduced
        assert code().size
    else:
        with pytest.raises(InputError, match=r"`(data|cdf|precision|shape|encoded)`"):
            code()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    axes=st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=7),
    precision=st.integers(1, 16),
    alphabet=st.integers(1, 300),
    skew=st.sampled_from([1, 50]),
    ending=st.sampled_from(["classic", "short"]),
)
def test_round_trip(axes, precision, alphabet, skew, ending):
    random, alphabet = np.random.default_rng(alphabet), min(alphabet, 2**precision)
    cdf = cdf_from_probabilities(
        random.random([n if own else 1 for n, own in axes] + [alphabet]) ** skew, precision
    )
    assert (np.diff(cdf) > 0).all() and (cdf[..., -1] == 2**precision).all()
    data = random.integers(0, alphabet, [n for n, _ in axes], np.int16)
    encoded = range_encode(data, cdf, precision=precision, ending=ending)
    assert_same(range_decode(encoded, np.int64(data.shape), cdf, precision=precision), data)


def test_a_long_stream_is_near_its_entropy_and_the_table_is_not_broadcast(loops):
    random = np.random.default_rng(0)
    cdf = cdf_from_probabilities(random.random((1, 3, 1, 1000)), 14)
    data = random.integers(0, 1000, (7, 3, 3500), np.int16)
    range_encode(data[:, :, :1], cdf, precision=14)  # compiles, which takes memory of its own
    tracemalloc.start()
    encoded = range_encode(data, cdf, precision=14)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.size * cdf.shape[-1] / 10
    bits = -np.log2(np.take_along_axis(np.diff(cdf), data[..., None], -1) / 2**14).sum()
    assert encoded.size == pytest.approx(bits / 8, rel=1e-3)
    assert_same(range_decode(encoded, np.int64(data.shape), cdf, precision=14), data)


@pytest.mark.parametrize("shape", [[2**40], [2**62, 0], [2**20, 2**20]])
def test_an_absurd_shape_is_refused(shape):
    cdf = np.int32([0, 1, 2]).reshape([1] * len(shape) + [3])
    with pytest.raises(InputError, match="`shape`"):
        range_decode(np.uint8([1]), np.int64(shape), cdf, precision=1)


@pytest.mark.parametrize("probabilities", [[], [0, 0], [1, -1], [1, np.nan], [1, 1, 1, 1, 1]])
def test_bad_probabilities_are_refused(probabilities):
    with pytest.raises(InputError, match="`probabilities`"):
        cdf_from_probabilities(probabilities, 2)
