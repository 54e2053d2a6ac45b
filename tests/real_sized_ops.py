"""Single ops at the sizes of real models, in any float type, for the tests and for benchmarks/detection.py."""

from functools import partial

import numpy as np
from judged_regions import Case, normal

ELEMENTWISE = (
    *("Atan", "Asinh", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish"),
    *("Relu", "Selu", "Sigmoid", "Sin", "Sinh", "Softplus", "Softsign", "Tan", "Tanh"),
)


def _operands(seed):
    """Returns for each op its node, and functions that draw its inputs."""

    def signed(*shape, scale=1.0, draw=0):
        return partial(normal, *shape, scale=scale, seed=2 * seed + draw)

    def positive(*shape):
        return lambda: np.random.default_rng([seed, *shape]).uniform(0.01, 1, shape)

    row, last = signed(128, 768), partial(np.array, [-1])
    picture, channels = signed(1, 32, 56, 56), {"g": positive(32), "b": signed(32, scale=0.1)}
    recurrent = {"x": signed(32, 2, 128), "w": signed(1, 384, 128, scale=0.09)}
    return {
        **{op: (f"{op}(x)", {"x": row}) for op in ELEMENTWISE},
        **{
            op: (f"{op}(x)", {"x": positive(128, 768)})
            for op in ("Acos", "Asin", "Log", "Reciprocal", "Sqrt")
        },
        **{op: (f"{op}(x, z)", {"x": row, "z": positive(768)}) for op in ("Add", "Mul", "Div")},
        "Pow": ("Pow(x, z)", {"x": positive(128, 768), "z": positive(768)}),
        "Softmax": ("Softmax(x)", {"x": signed(12, 512)}),
        "Softmax of one row": ("Softmax(x)", {"x": signed(1, 32000, scale=3)}),
        "LogSoftmax": ("LogSoftmax(x)", {"x": signed(4, 4096)}),
        "LayerNormalization": ("LayerNormalization(x, g)", {"x": signed(4, 4096), "g": positive(4096)}),
        "InstanceNormalization": ("InstanceNormalization(x, g, b)", {"x": picture, **channels}),
        "BatchNormalization": ("BatchNormalization(x, g, b, b, g)", {"x": picture, **channels}),
        "LpNormalization": ("LpNormalization(x)", {"x": signed(8, 768)}),
        "LRN": ("LRN <size = 5> (x)", {"x": picture}),
        **{
            op: (f"{op}(x, last)", {"x": positive(32, 4096), "last": last})
            for op in ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
        },
        "CumSum": ("CumSum(x, axis)", {"x": positive(4, 2048), "axis": partial(np.array, 1)}),
        "GlobalAveragePool": ("GlobalAveragePool(x)", {"x": positive(1, 16, 224, 224)}),
        "AveragePool": ("AveragePool <kernel_shape = [7, 7]> (x)", {"x": picture}),
        "MatMul": ("MatMul(x, w)", {"x": signed(4, 4096), "w": signed(4096, 64, scale=1 / 64)}),
        "Conv": ("Conv(x, w)", {"x": signed(1, 256, 8, 8), "w": signed(16, 256, 3, 3, scale=1 / 48)}),
        "ConvTranspose": (
            "ConvTranspose(x, w)",
            {"x": signed(1, 256, 32), "w": signed(256, 32, 8, scale=0.02)},
        ),
        "Resize": (
            'Resize <mode = "linear"> (x, , , size)',
            {"x": signed(1, 4, 56, 56), "size": partial(np.array, [1, 4, 100, 100])},
        ),
        "DFT": ("DFT(x)", {"x": signed(4, 512, 1)}),
        "GRU": (
            "GRU <hidden_size = 128> (x, w, r)",
            {**recurrent, "r": signed(1, 384, 128, scale=0.09, draw=1)},
        ),
    }


OPS = list(_operands(0))


def real_sized(op, dtype, seed=0):
    """Returns a case, and the result of a backend that computes it in float32 and rounds once."""
    node, draws = _operands(seed)[op]
    drawn = {name: draw() for name, draw in draws.items()}
    inputs = {name: x if x.dtype.kind == "i" else x.astype(dtype) for name, x in drawn.items()}
    wide = {name: x if x.dtype.kind == "i" else x.astype(np.float32) for name, x in inputs.items()}
    return Case(f"y = {node}", **inputs), Case(f"y = {node}", **wide).run().astype(dtype)


def scaled(result, size):
    return (result.astype(np.float64) * (1 + size)).astype(result.dtype)


def shifted(result, size):
    """Adds `size` times the rms to every element."""
    wide = result.astype(np.float64)
    return (wide + size * np.sqrt(np.mean(wide**2))).astype(result.dtype)
