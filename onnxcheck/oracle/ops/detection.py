"""Ops on the boxes of object detectors."""

import math

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import exact, ints, require
from onnxcheck.oracle.ops.elementwise import approximate
from onnxcheck.oracle.ops.indexing import checked
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel


@kernel("NonMaxSuppression")
def non_max_suppression(
    boxes: Interval,
    scores: Interval,
    limit: Interval | None = None,
    overlap: Interval | None = None,
    least: Interval | None = None,
    *,
    center_point_box: int = 0,
) -> Interval:
    require(scores.ndim == 3 and boxes.shape == (*scores.shape[::2], 4), "each box needs scores")
    one, other = np.split(exact(boxes), 2, -1)
    low, high = np.sort([one - other / 2, one + other / 2] if center_point_box else [one, other], 0)
    threshold, floor = exact(overlap).item() if overlap else 0, exact(least).item() if least else -np.inf
    if not np.isfinite(high - low).all() or not (np.abs(exact(scores) - floor) > 0).all():
        raise Unspecified("the spec does not say what becomes of NaN, or of a score on the threshold")

    selected: list[tuple[int, int, int]] = []
    for batch, group in np.ndindex(scores.shape[:2]):
        score, start, end = scores.value[batch, group], low[batch], high[batch]
        waiting, area = np.argsort(-score, kind="stable")[: (score > floor).sum()], (end - start).prod(-1)
        for _ in range(min(ints(limit)[0] if limit else 0, waiting.size)):
            if not waiting.size:
                break
            best, waiting = waiting[0], waiting[1:]
            selected.append((batch, group, best))
            sides = np.minimum(end[best], end[waiting]) - np.maximum(start[best], start[waiting])
            shared = np.maximum(sides, 0).prod(-1)
            excess = shared - threshold * (area[best] + area[waiting] - shared)
            # Each side of a box errs by a few roundings of its coordinates.
            reach = np.abs([start[best], end[best]]).max() * (end[best] - start[best]).sum()
            if ((np.abs(excess) < 16 * current().format(boxes.dtype).unit * reach) & (shared > 0)).any():
                raise NoOracle("whether two boxes overlap too much depends on rounding")
            if (score[waiting[:1]] == score[best]).any():
                raise Unspecified("the spec does not order boxes of equal score")
            waiting = waiting[excess <= 0]
    return Interval.of(np.reshape(selected, (-1, 3)), np.int64)


def _bin_weights(start: float, length: float, bins: int, samples: int, size: int, error: float) -> Array:
    """Each cell's weight in each bin along one axis, and how far an error in the coordinates can move it."""
    if not samples and 0 < abs(length / bins - round(length / bins)) < error:
        raise NoOracle("the number of samples in a bin depends on rounding")
    samples = samples or max(math.ceil(length / bins), 0)
    at = start + length / bins * (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples)
    if (at < -1 + error).any() or (at > size - error).any():
        raise Unspecified("the spec does not say what a sample outside the image is")
    distance = np.abs(at.clip(0, size - 1)[..., None] - np.arange(size))
    return np.stack([np.maximum(1 - distance, 0), error * (distance < 1 + error)]).sum(2) / max(samples, 1)


@kernel("RoiAlign")
def roi_align(
    x: Interval,
    rois: Interval,
    batches: Interval,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Interval:
    require(x.ndim == 4 and rois.shape == (batches.size, 4), "each box needs four coordinates and an image")
    if mode != "avg" or not np.isfinite(x.magnitude).all():
        raise NoOracle("the oracle aligns only averages of finite numbers")
    shifted = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    unit, size, inherited = current().format(x.dtype).unit, x.magnitude, x.radius
    value, radius = np.zeros((2, batches.size, x.shape[1], output_height, output_width))
    for index, image in enumerate(checked(exact(batches), x.shape[0])):
        start, end = exact(rois)[index].reshape(2, 2) * spatial_scale - 0.5 * shifted
        length = end - start if shifted else np.maximum(end - start, 1)
        error = 8 * unit * (np.abs([start, end]).max() + 1)
        (across, slip_x), (down, slip_y) = (
            _bin_weights(start[axis], length[axis], bins, sampling_ratio, x.shape[3 - axis], error)
            for axis, bins in enumerate((output_width, output_height))
        )
        value[index] = down @ x.value[image] @ across.T
        radius[index] = (slip_y @ size[image] + down @ inherited[image]) @ across.T + down @ size[
            image
        ] @ slip_x.T
    return approximate(Interval.around(value, radius, x.dtype), 16)
