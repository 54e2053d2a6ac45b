import math

import numpy as np
import pytest

from onnxcheck.numerics.distance import distance


@pytest.mark.parametrize("size", [1e-300, 1.0, 1e300])
def test_distance_is_relative_at_any_magnitude(size):
    assert distance(
        np.array([3, 4, np.nan, np.inf]) * size, np.array([3, 4.5, np.nan, np.inf]) * size
    ) == pytest.approx(0.1)


@pytest.mark.parametrize(
    "other",
    [np.float32([[1, 2]]), np.float64([1, 2]), np.float32([1, np.nan]), np.float32([1, np.inf]), [], None],
)
def test_distance_is_infinite_between_unlike_values(other):
    assert distance(np.float32([1, 2]), other) == math.inf


def test_distance_is_a_share_for_exact_types():
    assert distance(np.int64([2**60, 1]), np.int64([2**60 + 1, 1])) == 0.5
    assert distance(np.array(["a", "b"], object), np.array(["a", "c"], object)) == 0.5


def test_distance_looks_inside_sequences_and_maps():
    assert distance([np.float32([1]), np.float32([2])], [np.float32([1]), np.float32([3])]) == 0.5
    assert distance([{"a": 2.0}], [{"a": 3.0}]) == 0.5
    assert distance({"a": 2.0}, {"b": 2.0}) == math.inf
    assert distance(None, None) == 0
