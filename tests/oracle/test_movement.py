import numpy as np
import pytest
from against_runtime import bounds, check, codes, label, node, normal

from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle

X, WORDS = normal(2, 4, 6), np.array(["b c", "a", "b c", "d e f"], object)
REPEATS = codes(2, 9, 6, dtype="i8", high=3)

HEALTHY = [
    node("Reshape", X, [0, -1, 3]),
    node("Flatten", X, axis=-1),
    node("Squeeze", X[:1], axes=[0], opset=11),
    node("Unsqueeze", X, [-1, 1]),
    node("Expand", X[:, :1], [3, 1, 5, 1]),
    node("Range", *np.float32([0.3, 20, 0.7])),
    node("Range", 2**60, 2**60 - 20, -3),
    node("Transpose", X, perm=[1, 2, 0]),
    node("Concat", X, X[:, :0], -X, axis=-2),
    node("Split", X[..., :5], axis=2, num_outputs=3, outputs=3),
    node("Split", X, axis=1, split=[1, 3], outputs=2, opset=11),
    node("Slice", X, [-100, 9], [-100, -(2**63)], [1, 2], [-1, -2]),
    node("Slice", X, starts=[1], ends=[-1], axes=[2], opset=9),
    node("Tile", X, [1, 2, 3]),
    *(
        node("Pad", X, [1, 2, 3, 0], None, [1, -1], mode=mode)
        for mode in ("constant", "reflect", "edge", "wrap")
    ),
    node("Pad", X, [0, -1, 2, 1, 1, -3], np.float32(7)),
    node("Pad", X, pads=[0, 0, 2, 1, 0, 0], value=1.5, opset=10),
    node("Trilu", X, -1, upper=0),
    node("DepthToSpace", normal(1, 8, 2, 3), blocksize=2, mode="CRD"),
    node("SpaceToDepth", normal(1, 3, 4, 6), blocksize=2),
    node("ReverseSequence", X, [3, 1], batch_axis=0, time_axis=1),
    node("Gather", WORDS, [[-1, 0], [1, 1]]),
    node("GatherElements", X, REPEATS[..., :4], axis=1),
    node("GatherND", X, [[[1], [-1]], [[0], [2]]], batch_dims=1),
    *(
        node("ScatterElements", X, REPEATS, normal(2, 9, 6), axis=1, reduction=how)
        for how in ("add", "mul", "max")
    ),
    node("ScatterND", X, [[1, -1], [0, 2]], normal(2, 6)),
    node("OneHot", [[0, -1], [7, 2]], 4, np.float32([1, 3]), axis=1),
    node("NonZero", X > 0),
    node("Compress", X, [True, False, True], axis=2),
    node("Unique", REPEATS[:, :, 0], axis=1, sorted=0, outputs=4),
    node("Unique", WORDS, outputs=4),
    node("StringSplit", WORDS, maxsplit=1, outputs=2),
]


@pytest.mark.parametrize("case", HEALTHY, ids=label)
def test_the_runtime_is_accepted_and_a_fault_is_not(case):
    check(case)


@pytest.mark.parametrize(
    "case",
    [
        node("Reshape", X, [5, -1]),
        node("Gather", X, 2),
        node("Concat", X, X[:, :1], axis=0),
        node("Split", X, [1, 2], axis=1, outputs=2),
        node("Slice", X, [0], [1], [0], [0]),
        node("Squeeze", X, [0]),
    ],
    ids=label,
)
def test_inputs_that_the_spec_rejects_are_invalid(case):
    with pytest.raises(InvalidInputs):
        bounds(case)


def test_only_an_element_with_several_updates_is_unspecified():
    (y,) = bounds(node("ScatterElements", normal(3), [0, 0, 1], normal(3)))
    assert y.free.tolist() == [True, False, False]


def test_moved_elements_keep_the_sign_of_zero():
    (y,) = bounds(node("Pad", np.float32([-0.0]), [1, 0]))
    assert y.verbatim and np.signbit(y.value).tolist() == [False, True]


def test_a_random_dropout_has_no_oracle():
    with pytest.raises(NoOracle):
        bounds(node("Dropout", X, np.float32(0.5), True))
