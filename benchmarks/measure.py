"""What the benchmarks share: real models on disk, and the time and memory of a command."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import psutil

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
# The tests have the faulty backend and the converters.
sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("models", "tests")]

from fetch import fetch, sample_inputs

ONNXCHECK = Path(sys.executable).with_name("onnxcheck")


def real_model(name, folder):
    """The paths of a model and of inputs for it."""
    np.savez(inputs := Path(folder, f"{name}.npz"), **sample_inputs(name))
    return fetch(name), inputs


def seconds(*commands, codes=(0,)):
    """Wall-clock time of commands that run one after the other."""
    start = time.perf_counter()
    for command in commands:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode not in codes:
            sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - start


def median_seconds(tasks, rounds=5):
    """`tasks` maps names to functions that time one run. They take turns, so that load slows all alike."""
    times = [{name: task() for name, task in tasks.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in tasks}


def peak_megabytes(command, interval=0.03):
    """The exit code, and the most memory of all its processes together; a shared page counts once."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, peak = psutil.Popen(list(map(str, command)), **quiet), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(interval)
    return process.returncode, round(peak / 1e6)


def table(headings, rows):
    for row in chain([headings, ["---"] * len(headings)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def show_times(title, times):
    first = next(iter(times.values()))
    table([title, "seconds", "ratio"], [[name, f"{x:.2f}", f"{x / first:.2f}"] for name, x in times.items()])
