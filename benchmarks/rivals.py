"""Other ways to compare a model with optimisation off and on.

python benchmarks/rivals.py plain|script|polygraphy MODEL INPUTS.npz
"""

import os
import sys
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1")

import numpy as np


def session(model, level):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    return onnxruntime.InferenceSession(model, options)


def plain(model, feeds):
    """No comparison: the least that running the model twice can cost."""
    for level in ("DISABLE_ALL", "ENABLE_ALL"):
        session(model, level).run(None, feeds)


def polygraphy(model, feeds):
    from polygraphy.comparator import Comparator

    [result] = Comparator.compare_accuracy(_every_tensor(model, feeds))
    [[verdicts]] = result.values()
    print(f"{sum(not verdict for verdict in verdicts.values())} of {len(verdicts)}")


def script(model, feeds):
    """What people keep in CI: every tensor as an output, and `np.allclose`."""
    import onnx

    proto = onnx.load(model)
    inner = {name for node in proto.graph.node for name in node.output} - {x.name for x in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    tapped = proto.SerializeToString()
    expected, actual = (session(tapped, level).run(None, feeds) for level in ("DISABLE_ALL", "ENABLE_ALL"))
    print(sum(not np.allclose(x, y, 1e-5, 1e-5) for x, y in zip(actual, expected, strict=True)))


def _every_tensor(model, feeds):
    from polygraphy import constants
    from polygraphy.backend.onnx import modify_outputs, onnx_from_path
    from polygraphy.backend.onnxrt import OnnxrtRunner
    from polygraphy.comparator import Comparator
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    tapped = modify_outputs(onnx_from_path(model), outputs=constants.MARK_ALL).SerializeToString()
    runners = [OnnxrtRunner(session(tapped, level), name=level) for level in ("DISABLE_ALL", "ENABLE_ALL")]
    return Comparator.run(runners, data_loader=[feeds])


def polygraphy_commands(model, inputs):
    """Its command line has one optimisation level for all runners, so the comparison takes two commands."""
    loader, saved = Path(inputs).with_suffix(".py"), Path(inputs).with_suffix(".json")
    loader.write_text(f"import numpy\ndef load_data():\n    return [dict(numpy.load({str(inputs)!r}))]\n")
    command = [Path(sys.executable).with_name("polygraphy"), "run", model, "--onnxrt", "--silent"]
    command += ["--onnx-outputs", "*", "--data-loader-script", loader, "--graph-optimization-level"]
    return [*command, "ORT_DISABLE_ALL", "--save-outputs", saved], [
        *command,
        "ORT_ENABLE_ALL",
        "--load-outputs",
        saved,
    ]


if __name__ == "__main__":
    way, model, inputs = sys.argv[1:]
    {"plain": plain, "polygraphy": polygraphy, "script": script}[way](model, dict(np.load(inputs)))
