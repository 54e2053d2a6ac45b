"""Sets the time of everyday work beside the least that it could be done with.

python benchmarks/everyday.py [commands] [samples]
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measure import ONNXCHECK, median_seconds, real_model, seconds, table
from rivals import session
from scale import chain, long_tokens

RIVAL = [sys.executable, Path(__file__).with_name("rivals.py")]
FURTHER = 8  # samples


def commands(folder):
    (minilm, text), (int8, _) = real_model("minilm", folder), real_model("minilm_int8", folder)
    (resnet, image), (nodes, start) = real_model("resnet", folder), small_nodes(folder)
    rows = []
    for title, job, inputs, rounds in [
        ("`check` of MiniLM at 2x128", ["check", minilm], text, 7),
        ("`check` of MiniLM at 4x512", ["check", minilm], long_tokens(folder), 3),
        ("`check` of ResNet-50", ["check", resnet], image, 7),
        ("`check` of 20,000 small nodes", ["check", nodes], start, 3),
        ("`compare` of MiniLM with its int8 build", ["compare", minilm, int8], text, 3),
    ]:
        ways = {"ours": [ONNXCHECK, *job, "--inputs", inputs]}
        ways |= {way: [*RIVAL, way, job[1], inputs] for way in ("script", "plain")}
        ours, script, plain = median_seconds({x: partial(seconds, ways[x]) for x in ways}, rounds).values()
        rows.append([title, *(f"{x:.2f}" for x in (ours, script, ours / script, plain, ours / plain))])
    table(["", "seconds", "the script", "ratio", "two plain runs", "ratio"], rows)


def samples(folder):
    """A further sample costs what a job on many takes beyond one on two."""
    (minilm, text), (int8, _) = real_model("minilm", folder), real_model("minilm_int8", folder)
    feeds, rng, given = dict(np.load(text)), np.random.default_rng(0), []
    for number in range(2 + FURTHER):
        np.savez(
            path := Path(folder, f"{number}.npz"), **feeds | {"input_ids": rng.permuted(feeds["input_ids"])}
        )
        given += ["--inputs", path]
    rows = []
    for job, sides in [
        (["check", minilm], [(minilm, "DISABLE_ALL"), (minilm, "ENABLE_ALL")]),
        (["compare", minilm, int8], [(minilm, "DISABLE_ALL"), (int8, "DISABLE_ALL")]),
    ]:
        tasks = {
            count: partial(seconds, [ONNXCHECK, *job, *given[: 2 * count]]) for count in (2, 2 + FURTHER)
        }
        few, many = median_seconds(tasks, rounds=3).values()
        ours, plain = (many - few) / FURTHER, sum(one_run(*side, feeds) for side in sides)
        rows.append([f"`{job[0]}`", f"{ours:.3f}", f"{plain:.3f}", f"{ours / plain:.1f}"])
    table(["a further sample of MiniLM", "seconds", "one run on each side", "ratio"], rows)


def one_run(model, level, feeds):
    loaded, times = session(model, level), []
    for _ in range(9):
        start = time.perf_counter()
        loaded.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def small_nodes(folder):
    np.savez(inputs := folder / "small.npz", x=np.linspace(-2, 2, 64, dtype=np.float32).reshape(8, 8))
    return chain(folder / "small.onnx", ["Sin", "Neg", "Tanh", "Cos"] * 5_000, 8), inputs


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or ["commands", "samples"]:
            {"commands": commands, "samples": samples}[part](Path(scratch))
