"""Time and peak memory at ten times the nodes, batch and samples, and on a model above 2 GB.

python benchmarks/scale.py    (needs `polygraphy`, 16 GB of memory, and 12 GB in the temporary folder)
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir
from measure import ONNXCHECK, fetch, peak_megabytes, sample_inputs, seconds, table

RIVAL = [sys.executable, Path(__file__).with_name("rivals.py")]


def chain(path, op_types, width, weight=None):
    """Each node reads the one before it, and a MatMul also a weight that `weight` makes."""
    first = last = ir.val("x", ir.DataType.FLOAT, [8, width])
    nodes, weights = [], []
    for op_type in op_types:
        if op_type == "MatMul":
            tensor = ir.LazyTensor(weight, ir.DataType.FLOAT, ir.Shape([width, width]))
            weights.append(ir.val(f"w{len(weights)}", const_value=tensor))
        nodes.append(ir.node(op_type, [last, weights[-1]] if op_type == "MatMul" else [last]))
        [last] = nodes[-1].outputs
    last.type, last.shape = first.type, first.shape
    graph = ir.Graph([first], [last], nodes=nodes, initializers=weights, opset_imports={"": 20}, name="chain")
    ir.save(ir.Model(graph, ir_version=9), path, external_data=f"{path.name}.data" if weights else None)
    return path


def measured(label, *arguments):
    """Timed in a run of its own, since watching memory takes processor time."""
    command = [ONNXCHECK, *arguments, *["--no-search"] * (arguments[0] in ("check", "compare"))]
    return label, seconds(command), peak_megabytes(command)[1]


def show(title, results):
    table(
        [title, "seconds", "peak MB"], [[label, f"{time:.1f}", f"{peak:,}"] for label, time, peak in results]
    )


def growth(folder):
    minilm, pairs = fetch("minilm"), {}
    for count in (2_000, 20_000):
        model = chain(folder / f"{count}.onnx", ["Tanh", "Neg", "Sin", "Exp"] * (count // 4), 8)
        pairs.setdefault("nodes", []).append(measured(f"{count:,}", "check", model))
    for count in (100, 1_000):
        model = chain(folder / f"{count}.onnx", ["Tanh", "Neg", "Sin", "Exp"] * (count // 4), 48_000)
        pairs.setdefault("nodes, of 1.5 MB each", []).append(measured(f"{count:,}", "check", model))
    for batch in (2, 20):
        sizes = ["--dim", f"batch_size={batch}", "--dim", "sequence_length=128"]
        pairs.setdefault("batch of MiniLM", []).append(measured(batch, "check", minilm, *sizes))
    for count in (1, 10):
        (samples := folder / f"{count} samples").mkdir()
        for seed in range(count):
            np.savez(samples / f"{seed}.npz", **sample_inputs("minilm", seed))
        pairs.setdefault("samples of MiniLM", []).append(
            measured(count, "check", minilm, "--inputs", samples)
        )
    rows = [
        [name, f"{few} to {many}", f"{t:.1f} to {u:.1f}", f"{u / t:.1f}", f"{m:,} to {n:,}", f"{n / m:.1f}"]
        for name, ((few, t, m), (many, u, n)) in pairs.items()
    ]
    table(["ten times the", "count", "seconds", "ratio", "peak MB", "ratio"], rows)


def beside_rivals(title, model, inputs):
    commands = {
        "`onnxcheck check`": [ONNXCHECK, "check", model, "--inputs", inputs],
        "two plain runs": [*RIVAL, "plain", model, inputs],
        "Polygraphy's API": [*RIVAL, "polygraphy", model, inputs],
    }
    results = {name: peak_megabytes(command) for name, command in commands.items()}
    table(
        [title, "peak MB"],
        [[name, "fails" if code else f"{peak:,}"] for name, (code, peak) in results.items()],
    )


def long_tokens(folder):
    inputs = {name: np.tile(tokens, (2, 4)) for name, tokens in sample_inputs("minilm").items()}
    np.savez(folder / "long.npz", **inputs)
    return folder / "long.npz"


def long_texts(folder):
    beside_rivals("MiniLM at 4x512", fetch("minilm"), long_tokens(folder))


def large(folder, layers=40, width=4096):
    rng = np.random.default_rng(0)
    model = chain(
        folder / "large.onnx",
        ["MatMul", "Tanh"] * layers,
        width,
        lambda: ir.tensor(rng.standard_normal((width, width), np.float32) / 50),
    )
    np.savez(folder / "large.npz", x=rng.standard_normal((8, width), np.float32))
    title = f"{layers * 4 * width**2 / 1e6:,.0f} MB of weights"
    beside_rivals(title, model, folder / "large.npz")
    checked = folder / "checked.onnx"
    commands = [
        ["check", model],
        ["rewrite", model, "-o", checked],
        ["run", checked],
        ["compare", model, model],
    ]
    show(title, [measured(f"`{command[0]}`", *command) for command in commands])


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for part in (growth, long_texts, large):
            part(Path(scratch))
