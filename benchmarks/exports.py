"""Checks the exports of five pretrained models against their modules, beside `torch.onnx.verification`.

Usage: python benchmarks/exports.py [--faults | --verification] [MODEL...]

Times are taken in this process, after a first export and a first check have done the imports. With --faults,
every Linear and Conv is made 1e-5 too large, a fifth of them at a time, and the blamed submodules are counted.
With --verification, torch's own tool runs on the dynamo exports, which takes minutes for each.
"""

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path

import torch
from measure import table
from torch.onnx.verification import verify_onnx_program

import onnxcheck

import pretrained  # isort: skip (`measure` has put it on the path)

MODELS = ("minilm", "resnet", "vit", "distilgpt2", "t5")
EXPORTERS = {"TorchScript": False, "dynamo": True}
SHARES = 5


def timed(function, *args, **options):
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def sound(built, path, program, exporting):
    """The time of one sample beside that of the export, and the verdicts without and with the search."""
    report, checking = timed(onnxcheck.compare, built, path, search=False)
    times = f"{exporting:.1f}", f"{checking:.1f}", f"{checking / exporting:.2f}"
    return *times, report.verdict, onnxcheck.compare(built, path).verdict


def verification(built, path, program, exporting):
    """Its seconds, and how many values miss the tolerances of `torch.testing.assert_close`."""
    if program is None:
        return "cannot run", ""
    try:
        values, seconds = timed(verify_onnx_program, program, compare_intermediates=True)
    except Exception as error:
        return type(error).__name__, ""
    beyond = sum(x.max_abs_diff > 1e-5 and x.max_rel_diff > 1.3e-6 for x in values)
    return f"{seconds:.1f}", f"{beyond} of {len(values)}"


def planted(built, path, program, exporting):
    """How many of the scaled layers are blamed, and how many other submodules."""
    net = built[0]
    layers = {n: x for n, x in net.named_modules() if type(x).__name__ in ("Linear", "Conv1D", "Conv2d")}
    found = others = 0
    for share in range(SHARES):
        chosen = {name: layers[name].weight for name in list(layers)[share::SHARES]}
        for name, weight in chosen.items():  # a new parameter, since a head may share the embedding's
            layers[name].weight = torch.nn.Parameter(weight * (1 + 1e-5))
        blamed = {
            x for finding in onnxcheck.compare(built, path, search=False).findings for x in finding.modules
        }
        for name, weight in chosen.items():
            layers[name].weight = weight
        found, others = found + len(blamed & chosen.keys()), others + len(blamed - chosen.keys())
    return f"{found} of {len(layers)}", others


HEADINGS = {
    sound: ["export, s", "one sample, s", "ratio", "verdict", "with the search"],
    verification: ["verification, s", "it flags"],
    planted: ["found at their submodule", "others blamed"],
}


def rows(names, folder, measure):
    for name in names:
        built = getattr(pretrained, name)()
        for exporter, dynamo in EXPORTERS.items():
            path = Path(folder, f"{name}-{exporter}.onnx")
            program, exporting = timed(pretrained.export, built, path, dynamo=dynamo)
            yield name, exporter, *measure(built, path, program, exporting)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--faults", dest="measure", action="store_const", const=planted, default=sound)
    parser.add_argument("--verification", dest="measure", action="store_const", const=verification)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        small, path = (torch.nn.Linear(2, 2).eval(), (torch.ones(2),)), Path(folder, "first.onnx")
        for dynamo in EXPORTERS.values():
            torch.onnx.export(*small, path, dynamo=dynamo, verbose=False)
        onnxcheck.compare(small, path)
        headings = ["model", "exporter", *HEADINGS[options.measure]]
        table(headings, rows(options.models, folder, options.measure))


if __name__ == "__main__":
    main()
