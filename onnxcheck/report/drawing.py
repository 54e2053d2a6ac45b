"""The geometry of the page's pictures. The templates turn it into SVG."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import groupby
from typing import NamedTuple

from onnxcheck.findings import Vertex

BOX_WIDTH, BOX_HEIGHT = 156, 22
_ROW, _GAP = 34, 14  # from one row of boxes to the next, and between neighbours


class Layout(NamedTuple):
    width: float
    height: float
    corners: list[tuple[float, float]]  # of each vertex's box
    edges: list[str]  # SVG paths


def layout(vertices: Sequence[Vertex]) -> Layout:
    """Top down. An edge that skips rows gets a lane of its own beside their boxes."""
    depths: list[int] = []
    for vertex in vertices:
        depths.append(max((depths[source] + 1 for source in vertex.reads), default=0))
    edges = [(source, target) for target, vertex in enumerate(vertices) for source in vertex.reads]
    for index, vertex in enumerate(vertices):
        if not vertex.reads:  # just above its first reader
            depths[index] = (
                min((depths[target] for source, target in edges if source == index), default=1) - 1
            )
    used, corners, paths = defaultdict[int, float](float), {}, []
    for index in sorted(range(len(vertices)), key=lambda index: not vertices[index].reads):
        corners[index] = used[depths[index]], depths[index] * _ROW
        used[depths[index]] += BOX_WIDTH + _GAP
    for source, target in edges:
        (x, y), (end_x, end_y) = corners[source], corners[target]
        if skipped := range(depths[source] + 1, depths[target]):
            lane = max(used[row] for row in skipped)
            used.update(dict.fromkeys(skipped, lane + _GAP))
            start, end = (_toward(left, lane) for left in (x, end_x))
            curves = f"{_curve(start, y + BOX_HEIGHT, lane, y + _ROW)}V{end_y - _ROW + BOX_HEIGHT}"
            curves += _curve(lane, end_y - _ROW + BOX_HEIGHT, end, end_y)
        else:
            start, end = _toward(x, end_x + BOX_WIDTH / 2), _toward(end_x, x + BOX_WIDTH / 2)
            curves = _curve(start, y + BOX_HEIGHT, end, end_y)
        paths.append(f"M{start},{y + BOX_HEIGHT}{curves}")
    height = max(depths) * _ROW + BOX_HEIGHT
    return Layout(max(used.values()) - _GAP, height, [corners[index] for index in sorted(corners)], paths)


def _toward(left: float, x: float) -> float:
    """The point on a box's side that is nearest to x."""
    return min(max(x, left + _GAP), left + BOX_WIDTH - _GAP)


def _curve(x: float, y: float, end_x: float, end_y: float) -> str:
    return f"C{x},{end_y} {end_x},{y} {end_x},{end_y}"


class Chart(NamedTuple):
    """In percent of the plot, from its top left corner."""

    ticks: list[tuple[str, float]]
    series: list[list[tuple[float, float]]]


def chart(*series: Sequence[float | None]) -> Chart | None:
    """Errors on a logarithmic axis, with a place for zero at its foot. None if nothing was measured."""
    if all(error is None for errors in series for error in errors):
        return None
    powers = [math.log10(error) for errors in series for error in errors if error] or [-7.5]
    top = math.floor(max(powers)) + 1
    bottom = max(math.floor(min(powers)), top - 24)

    def height(power: float) -> float:
        return round(88 * (top - max(power, bottom)) / (top - bottom), 1)

    ticks = [(f"1e{x}", height(x)) for x in range(top, bottom - 1, -math.ceil((top - bottom) / 5))]
    points = [
        [
            (round(100 * (index + 0.5) / len(errors), 3), height(math.log10(error)) if error else 100)
            for index, error in enumerate(errors)
            if error is not None
        ]
        for errors in series
    ]
    return Chart([*ticks, ("0", 100)], points)


def bands(statuses: Sequence[str], wanted: Container[str]) -> str:
    """An SVG path over the chart, which covers each run of nodes with a wanted status."""
    path, left = "", 0.0
    for covered, run in groupby(status in wanted for status in statuses):
        right = left + 100 * len(list(run)) / len(statuses)
        if covered:
            path += f"M{left:.6g},0H{right:.6g}V100H{left:.6g}z"
        left = right
    return path
