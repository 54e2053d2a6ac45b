"""Times `check` beside Polygraphy, a finding beside a pass, and start-up. Needs `polygraphy`.

python benchmarks/speed.py
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from measure import ONNXCHECK, median_seconds, real_model, seconds, show_times
from rivals import polygraphy_commands

RIVAL = [sys.executable, Path(__file__).with_name("rivals.py")]


def beside_rivals(name, folder):
    model, inputs = real_model(name, folder)
    times = median_seconds(
        {
            "`onnxcheck check`": partial(seconds, [ONNXCHECK, "check", model, "--inputs", inputs]),
            "Polygraphy's command line": partial(seconds, *polygraphy_commands(model, inputs), codes=(0, 1)),
            "Polygraphy's API": partial(seconds, [*RIVAL, "polygraphy", model, inputs]),
        }
    )
    show_times(name, times)
    flagged = subprocess.check_output([*RIVAL, "polygraphy", model, inputs], text=True).strip()
    print(f"At its default tolerance, Polygraphy fails {flagged} tensors of this healthy model.\n")


def with_a_fault(folder):
    """ONNX Runtime fuses a layer norm without reading its exponent, so an exponent of 4 is a real fault."""
    healthy, inputs = real_model("minilm", folder)
    model = onnx.load(healthy)
    power = [node for node in model.graph.node if node.op_type == "Pow"][6]
    power.input[1] = "four"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(4), "four"))
    onnx.save(model, faulty := Path(folder, "faulty.onnx"))
    check = [ONNXCHECK, "check", "--inputs", inputs]
    tasks = {
        "healthy": partial(seconds, [*check, healthy]),
        "a fusion fault, explained": partial(seconds, [*check, faulty], codes=(1,)),
        "the same, with a reproducer": partial(
            seconds, [*check, faulty, "--reproducers", folder], codes=(1,)
        ),
    }
    show_times("minilm", median_seconds(tasks))


def start_up():
    tasks = {
        "`import numpy`": partial(seconds, [sys.executable, "-c", "import numpy"]),
        "`onnxcheck --help`": partial(seconds, [ONNXCHECK, "--help"]),
    }
    show_times("start-up", median_seconds(tasks, rounds=15))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        beside_rivals("minilm", scratch)
        beside_rivals("resnet", scratch)
        with_a_fault(scratch)
    start_up()
