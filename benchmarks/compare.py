"""Times `compare` beside a healthy `check`, and tries its remedy in the real quantiser.

python benchmarks/compare.py
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import ONNXCHECK, fetch, median_seconds, real_model, sample_inputs, seconds, show_times, table

import onnxcheck


def ranking(folder):
    model, inputs = real_model("minilm", folder)
    quantised = fetch("minilm_int8")
    commands = {
        "`check` of float32": ["check", model],
        "`check` of int8": ["check", quantised],
        "`compare` of the two": ["compare", model, quantised],
    }
    tasks = {name: partial(seconds, [ONNXCHECK, *x, "--inputs", inputs]) for name, x in commands.items()}
    show_times("MiniLM", median_seconds(tasks))


def remedy(folder, name, converter):
    """The budget is 70% of the error that the plain conversion has."""
    import converters

    model, feeds = fetch(name), sample_inputs(name)
    convert = partial(getattr(converters, converter), model, Path(folder, "converted.onnx"), [feeds])
    before = onnxcheck.compare(model, converted := convert(), feeds).end_to_end[0].relative_error
    report = onnxcheck.compare(model, converted, feeds, max_error=0.7 * before)
    after = onnxcheck.compare(model, convert(keep=report.remedy.nodes), feeds).end_to_end[0].relative_error
    errors = [f"{x:.3g}" for x in (before, 0.7 * before, report.remedy.relative_error, after)]
    return [f"{name}, {converter}", len(report.remedy.nodes), *errors, f"{report.seconds:.0f}"]


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        ranking(scratch)
        rows = [remedy(scratch, *each) for each in (("minilm", "dynamic"), ("resnet", "qdq"))]
    table(["conversion", "nodes kept", "error", "budget", "predicted", "quantised again", "seconds"], rows)
