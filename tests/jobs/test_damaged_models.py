"""A damaged model is refused or checked. It is never taken for a bug of ours, and never hangs."""

import os

import numpy as np
import onnx
import pytest
from helpers import DATA, ROOT

import onnxcheck
from onnxcheck.report import html, junit, terminal

ROUNDS = int(os.environ.get("ONNXCHECK_TEST_MUTATIONS", 1))
CNN = ROOT / "models/tiny_cnn.onnxtxt"


def mutants(data, count):
    rng = np.random.default_rng(len(data))
    for number in range(count * ROUNDS):
        mutant = np.frombuffer(data, np.uint8).copy()
        if number % 8:
            places = rng.integers(len(data), size=rng.integers(1, 3))
            mutant[places] ^= 1 << rng.integers(8, size=len(places), dtype=np.uint8)
        yield mutant.tobytes()[: None if number % 8 else rng.integers(len(data))]


def binary(path):
    return onnx.parser.parse_model(path.read_text()).SerializeToString()


JOBS = {
    "check": (".onnx", lambda: binary(CNN), lambda path: onnxcheck.check(path, timeout=10)),
    "text": (".onnxtxt", CNN.read_bytes, lambda path: onnxcheck.check(path, timeout=10)),
    "compare": (".onnx", lambda: binary(CNN), lambda path: onnxcheck.compare(CNN, path, timeout=10)),
    "run": (
        ".onnx",
        (DATA / "formats/instrumented-1.onnx").read_bytes,
        lambda path: onnxcheck.run(path, timeout=10).report,
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_damaged_model(job, tmp_path):
    suffix, source, run = JOBS[job]
    refused = 0
    for number, data in enumerate(mutants(source(), 16)):
        (path := tmp_path / f"{number}{suffix}").write_bytes(data)
        try:
            report = run(path)
        except onnxcheck.InputError as error:
            refused += 1
            assert "\n" not in str(error)
        else:
            assert all(renderer.render(report) for renderer in (terminal, html, junit))
    assert refused
