"""The data behind the page's pictures, and their geometry."""

import itertools

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from helpers import model
from hypothesis import given
from hypothesis import strategies as st

from onnxcheck.findings import Vertex
from onnxcheck.graph.region import Region
from onnxcheck.localize.pictures import error_map, subgraph
from onnxcheck.report import drawing


def picture(body, constants=""):
    proto = model("(float[N] x) => (float[N] y)", body, constants=constants)
    return subgraph(Region.whole(ir.from_proto(proto)), {"x": np.zeros(4, np.float32)})


def test_a_subgraph_has_small_constants_inside_their_nodes():
    assert picture(
        "a = Pow (x, p) b = Mul (a, w) y = Add (b, x)", "float p = {4}, float[4] w = {1,2,3,4}"
    ) == [
        Vertex("input", "x", "float[4]"),
        Vertex("node", "a", "Pow {4.0}", [0]),
        Vertex("constant", "w", "float[4]"),
        Vertex("node", "b", "Mul", [1, 2]),
        Vertex("node", "y", "Add", [0, 3]),
        Vertex("output", "y", "output", [4]),
    ]


def test_a_long_subgraph_says_how_much_is_left_out():
    names = ["x", *(f"t{number}" for number in range(39)), "y"]
    vertices = picture(" ".join(f"{b} = Neg ({a})" for a, b in itertools.pairwise(names)))
    assert (len(vertices), vertices[-1].label) == (18, "24 more")


def test_the_map_finds_one_wrong_channel():
    right = np.zeros((1, 8, 4, 200), np.float32)
    got = right.copy()
    got[0, 5] = 1
    found = error_map(right, got)
    assert found.shares[1] == [0, 0, 0, 0, 0, 1, 0, 0]
    assert found.shares[2] == [0.25] * 4
    assert found.grid == ["0" * 50] * 10 + ["9" * 50] * 2 + ["0" * 50] * 4


@pytest.mark.parametrize(
    ("right", "got", "grid"),
    [
        (np.zeros(5), np.array([1, 0.09, 0.009, 0.0009, 0]), "96300"),
        (np.float32([1, 2, np.nan]), np.float32([np.nan, 2.5, np.nan]), "900"),
        (np.float32([np.inf, 1]), np.float32([np.inf, 2]), "09"),
        (np.float32([0, 0]), np.float32([0, -0.0]), "09"),
        (np.uint8([0, 200]), np.uint8([20, 0]), "69"),
        (np.int64([2**60, 1]), np.int64([2**60 + 1, 1]), "90"),
        (np.array([True, False]), np.array([True, True]), "09"),
        (np.array(["a", "b"], object), np.array(["c", "b"], object), "90"),
        (np.array([1, 2], ml_dtypes.bfloat16), np.array([1, 3], ml_dtypes.bfloat16), "09"),
        (np.array([1, 2], ml_dtypes.int4), np.array([1, 3], ml_dtypes.int4), "09"),
    ],
)
def test_the_map_shows_the_wrong_elements_of_any_type(right, got, grid):
    assert error_map(right, got).grid == [grid]


@pytest.mark.parametrize(
    ("right", "got"),
    [
        (np.ones(3), np.ones(3)),
        (np.ones(3), np.zeros(4)),
        (np.ones(1), np.zeros(1)),
        ([np.ones(3)], [np.zeros(3)]),
    ],
)
def test_no_map_where_it_would_show_nothing(right, got):
    assert error_map(right, got) is None


@given(st.lists(st.sets(st.integers(0, 11), max_size=3), min_size=1, max_size=12))
def test_boxes_never_overlap_and_edges_point_down(sources):
    vertices = [
        Vertex("node", "", "", [x for x in reads if x < index]) for index, reads in enumerate(sources)
    ]
    width, height, corners, edges = drawing.layout(vertices)
    for (x, y), (other_x, other_y) in itertools.combinations(corners, 2):
        assert abs(x - other_x) > drawing.BOX_WIDTH or abs(y - other_y) > drawing.BOX_HEIGHT
    assert all(
        0 <= x <= width - drawing.BOX_WIDTH and 0 <= y <= height - drawing.BOX_HEIGHT for x, y in corners
    )
    drops = [corners[index][1] - corners[x][1] for index, each in enumerate(vertices) for x in each.reads]
    assert len(drops) == len(edges)
    assert all(drop > 0 for drop in drops)


def test_the_chart_puts_errors_on_their_ticks_and_zero_below_all():
    chart = drawing.chart([1e-7, None, 1e-3, 0.0])
    ticks = dict(chart.ticks)
    assert chart.series == [[(12.5, ticks["1e-7"]), (62.5, ticks["1e-3"]), (87.5, ticks["0"])]]
    assert ticks["1e-3"] < ticks["1e-7"] < ticks["0"]


@given(st.lists(st.floats(0, allow_infinity=False), min_size=1))
def test_any_error_stays_inside_the_chart(errors):
    assert all(0 <= y <= 100 for _, y in drawing.chart(errors).series[0])


def test_a_band_covers_a_run_of_nodes():
    assert drawing.bands(["pass", "fail", "fail", "pass"], ["fail"]) == "M25,0H75V100H25z"
