"""Times each reference kernel against a rival in the same run. Needs the extra `fast`, and `constriction`.

python benchmarks/reference_kernels.py
"""

import os
import sys
import time

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import constriction
import numpy as np
import onnx
import onnxruntime

from onnxcheck.custom_ops.pooling import quantized_avg_pool
from onnxcheck.custom_ops.range_coding import cdf_from_probabilities, range_decode, range_encode
from onnxcheck.custom_ops.reorder import reorder

RANDOM = np.random.default_rng(0)


def best_times(*actions, repeats=15):
    """Processor time, taken in turns so that a busy machine slows both alike. Each action uses one thread."""
    best = [float("inf")] * len(actions)
    for _ in range(repeats):
        for index, action in enumerate(actions):
            start = time.process_time()
            action()
            best[index] = min(best[index], time.process_time() - start)
    return best


def range_coding(name, probabilities):
    probabilities = probabilities / probabilities.sum()
    symbols = RANDOM.choice(256, 4_000_000, p=probabilities).astype(np.int32)
    data, shape = symbols.astype(np.int16), np.array(symbols.shape)
    cdf = cdf_from_probabilities(probabilities[None], 16)
    model = constriction.stream.model.Categorical(probabilities, perfect=False)

    def rival_encode():
        encoder = constriction.stream.queue.RangeEncoder()
        encoder.encode(symbols, model)
        return encoder.get_compressed()

    ours, theirs = range_encode(data, cdf, precision=16), rival_encode()
    assert np.array_equal(range_decode(ours, shape, cdf, precision=16), data)
    times = best_times(lambda: range_encode(data, cdf, precision=16), rival_encode)
    yield f"encode 4M, {name}", "constriction", 2, times
    times = best_times(
        lambda: range_decode(ours, shape, cdf, precision=16),
        lambda: constriction.stream.queue.RangeDecoder(theirs).decode(model, symbols.size),
    )
    yield f"decode 4M, {name}", "constriction", 1, times


def pooling(size, stride):
    x = RANDOM.integers(0, 256, (8, 112, 112, 64), np.uint8)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        pool (uint8[8, 112, 112, 64] x) => (uint8[8, h, w, 64] y) <float s = {{1}}, uint8 z = {{0}}> {{
            y = com.microsoft.QLinearAveragePool <kernel_shape = [{size}, {size}], channels_last = 1,
                strides = [{stride}, {stride}], auto_pad = "SAME_UPPER"> (x, s, z, s, z)
        }}""")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    window = {"ksize": [1, size, size, 1], "strides": [1, stride, stride, 1]}
    times = best_times(
        lambda: quantized_avg_pool(x, np.float32(0), np.float32(255), **window),
        lambda: session.run(None, {"x": x}),
    )
    yield f"average pool {size}x{size}, stride {stride}", "QLinearAveragePool", 3, times


def reordering():
    x, scale = RANDOM.normal(100, 100, (8, 64, 112, 112)).astype(np.float32), np.float32([0.7])

    def ours():
        return reorder(x.ravel(), scale, dims=x.shape, src_layout="nchw", dst_layout="nhwc", to=2)

    def one_line():
        return np.clip(np.rint(x * scale), 0, 255).astype(np.uint8).transpose(0, 2, 3, 1).ravel()

    assert np.array_equal(ours(), one_line())
    yield "reorder f32 nchw to u8 nhwc", "one line of NumPy", 1, best_times(ours, one_line)


def main():
    benchmarks = [
        range_coding("uniform", np.ones(256)),
        range_coding("Zipf 1.2", np.arange(1, 257) ** -1.2),
        *(pooling(size, stride) for size, stride in [(2, 2), (3, 2), (3, 1)]),
        reordering(),
    ]
    print(f"{'':32}{'ours':>9}  {'rival':20}{'':>9}  ratio  target")
    missed = False
    for benchmark in benchmarks:
        for name, rival, target, (ours, theirs) in benchmark:
            missed |= ours > target * theirs
            times = f"{ours * 1e3:6.1f} ms  {rival:20}{theirs * 1e3:6.1f} ms"
            print(f"{name:32}{times}  {ours / theirs:5.2f}  <= {target}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
