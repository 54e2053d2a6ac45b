"""Times `compare --generate` of SmolLM2 in float32 and in 4 bits, beside generating on both plainly.

Usage: python benchmarks/generation.py FOLDER [--large]    (needs onnxruntime-genai, whose builder fills FOLDER)

With --large the model is SmolLM2-360M with each of its layers twice, which takes 2.7 GB in float32.
"""

import argparse
import copy
import subprocess
import sys
import time
from pathlib import Path

from measure import ONNXCHECK, peak_megabytes, table

STEPS = 32
PLAIN = """
import sys, numpy as np, onnxruntime as ort
sessions = [ort.InferenceSession(path) for path in sys.argv[2:]]
empty = lambda session: {x.name: np.zeros((1, x.shape[1], 0, 64), "f") for x in session.get_inputs()[2:]}
caches, ids, length = list(map(empty, sessions)), np.arange(9)[None], 0
for _ in range(int(sys.argv[1])):
    length += ids.size
    feeds = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64)}
    results = [session.run(None, feeds | cache) for session, cache in zip(sessions, caches)]
    caches = [dict(zip(cache, result[1:])) for cache, result in zip(caches, results)]
    ids = results[0][0][:, -1:].argmax(-1)
"""


def nearly(layer):
    """A copy with other bits, since ONNX Runtime keeps equal weights once."""
    twin = copy.deepcopy(layer)
    for weight in twin.parameters():
        weight.data *= 1.02
    return twin


def source(folder, is_large):
    import transformers

    name = f"HuggingFaceTB/SmolLM2-{'360M' if is_large else '135M'}-Instruct"
    net = transformers.AutoModelForCausalLM.from_pretrained(name)
    if is_large:
        layers = [x for layer in net.model.layers for x in (layer, nearly(layer))]
        net.model.layers, net.config.num_hidden_layers = type(net.model.layers)(layers), len(layers)
    net.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def built(folder, precision, is_large):
    if not (folder / "source").exists():
        source(folder / "source", is_large)
    if not (path := folder / precision / "model.onnx").exists():
        options = [
            "-i",
            folder / "source",
            "-o",
            path.parent,
            "-p",
            precision,
            "-e",
            "cpu",
            "-c",
            folder / "cache",
        ]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    return path


def measured(command):
    start = time.perf_counter()
    code, megabytes = peak_megabytes(command, interval=0.25)
    assert code == 0, command
    return time.perf_counter() - start, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--large", action="store_true")
    options = parser.parse_args()
    models = [built(options.folder, precision, options.large) for precision in ("fp32", "int4")]
    plain = [sys.executable, "-c", PLAIN, STEPS, *models]
    runs = {"both models, plainly": sorted(measured(plain) for _ in range(3))[1]}
    for steps in [STEPS] if options.large else [STEPS, 4 * STEPS]:
        runs[f"`compare --generate {steps}`"] = measured([ONNXCHECK, "compare", *models, "--generate", steps])
    base = next(iter(runs.values()))
    rows = (
        (name, f"{s:.1f}", f"{s / base[0]:.1f}", mb, f"{mb / base[1]:.2f}") for name, (s, mb) in runs.items()
    )
    table(["", "seconds", "ratio", "peak MB", "ratio"], rows)


if __name__ == "__main__":
    main()
