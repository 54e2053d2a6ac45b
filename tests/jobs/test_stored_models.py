"""Instrumented models: in a stock session, from an earlier release, and from someone not to be trusted."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from helpers import DATA, live_case, model, run_plain, statuses, unavailable

import onnxcheck

X = {"x": np.float32([0.5, 1, 2])}


def scaled(factor=2):
    return model(
        "(float[3] x) => (float[3] y)", "s = Sin (x) y = Mul (s, k)", constants=f"float k = {{{factor}}}"
    )


def on_backend(checked, backend):
    proto = ir.to_proto(checked)
    for attribute in (x for node in proto.graph.node for x in node.attribute if x.name == "candidate"):
        attribute.s = backend.encode()
    return proto


def test_a_stock_session_is_quiet_when_healthy_and_logs_or_fails_on_a_fault(caplog):
    run_plain(ir.to_proto(onnxcheck.rewrite(scaled())), X, custom_ops=True)
    assert not caplog.records

    folder, _ = live_case("layernorm-fourth-power")
    feeds = dict(np.load(folder / "inputs.npz"))
    [y] = run_plain(ir.to_proto(onnxcheck.rewrite(folder / "model.onnx")), feeds, custom_ops=True)
    np.testing.assert_array_equal(y, run_plain(folder / "model.onnx", feeds)[0])
    assert ["wrong side candidate" in record.message for record in caplog.records] == [True]
    with pytest.raises(Exception, match="wrong side candidate"):
        run_plain(
            ir.to_proto(onnxcheck.rewrite(folder / "model.onnx", fail_fast=True)), feeds, custom_ops=True
        )


def test_stock_sessions_that_differ_only_in_weights_run_from_many_threads():
    options = ort.SessionOptions()
    options.register_custom_ops_library(onnxcheck.get_library_path())
    stored = {k: ir.to_proto(onnxcheck.rewrite(scaled(k))).SerializeToString() for k in (2, 3)}
    sessions = {k: ort.InferenceSession(data, options) for k, data in stored.items()}
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: sessions[2 + i % 2].run(None, {"x": X["x"] + i})[0], range(20)))
    for i, y in enumerate(results):
        np.testing.assert_allclose(y, np.sin(X["x"] + i) * (2 + i % 2), rtol=1e-5)


def test_a_model_never_chooses_a_program(tmp_path):
    (program := tmp_path / "python").write_text(f"#!/bin/sh\ntouch {tmp_path / 'ran'}\n")
    program.chmod(0o755)
    proto = on_backend(onnxcheck.rewrite(scaled()), f"cpu:python={program}")
    with pytest.raises(Exception, match="may only store"):
        run_plain(proto, X, custom_ops=True)
    [entry] = proto.metadata_props
    entry.value = entry.value.replace('"candidate":"cpu"', f'"candidate":"cpu:python={program}"')
    with pytest.raises(onnxcheck.InputError, match="may only store"):
        onnxcheck.run(proto, X)
    assert not (tmp_path / "ran").exists()


def test_rewrite_stores_optimiser_settings_and_nothing_else():
    checked = onnxcheck.rewrite(scaled(), candidate="faulty:op=Sin,opt=basic")
    assert onnxcheck.run(checked, X).report.candidate == "faulty:opt=basic"


def test_format_1_runs_and_a_newer_format_is_refused():
    path = DATA / "formats" / "instrumented-1.onnx"
    feeds = {"image": np.random.default_rng(0).normal(size=(1, 1, 5, 5)).astype(np.float32)}
    report, [outputs] = onnxcheck.run(path, feeds)
    assert (report.verdict, len(report.nodes)) == ("pass", 7)
    np.testing.assert_array_equal(run_plain(path, feeds, custom_ops=True)[0], outputs["scores"])
    proto = onnx.load(path)
    proto.metadata_props[0].value = '{"format_version": 2}'
    with pytest.raises(onnxcheck.InputError, match="newer release"):
        onnxcheck.run(proto, feeds)


@pytest.mark.parametrize(("other", "verdict"), [("Sin", "pass"), ("Cos", "fail")])
def test_a_parallel_check_placed_by_hand_decides_the_verdict(other, verdict):
    body = f"a = Sin (x) b = {other} (x) y = ai.onnxcheck.ParallelCheck <failfast = 1> (a, b)"
    report = onnxcheck.run(
        model("(float[3] x) => (float[3] y)", body, opsets='"": 20, "ai.onnxcheck": 1'), X
    ).report
    assert (report.verdict, statuses(report)["y"]) == (verdict, verdict)


def test_a_kernels_exception_names_the_node_and_the_message():
    @onnxcheck.onnx_op(op_type="Grumpy", domain="test.stored")
    def grumpy(x):
        raise ValueError("not today")

    proto = model(
        "(float[3] x) => (float[3] y)", "y = test.stored.Grumpy (x)", opsets='"": 20, "test.stored": 1'
    )
    with pytest.raises(onnxcheck.InputError, match="Grumpy node 'y': ValueError: not today"):
        onnxcheck.check(proto, X)


def test_a_model_that_needs_a_compiled_library(tmp_path):
    if not (compiler := shutil.which("cc")):
        unavailable("no C compiler")
    library = tmp_path / "twice.so"
    subprocess.run(
        [compiler, "-shared", "-fPIC", Path(__file__).with_name("twice.c"), "-o", library], check=True
    )
    body = "s = Sin (x) t = test.native.Twice (s) y = Cos (t)"
    proto = model("(float[3] x) => (float[3] y)", body, opsets='"": 20, "test.native": 1')
    with pytest.raises(onnxcheck.InputError, match="--custom-ops"):
        onnxcheck.check(proto, X)
    report, [outputs] = onnxcheck.run(onnxcheck.rewrite(proto, custom_ops=[library]), X, custom_ops=[library])
    assert statuses(report) == {"s": "pass", "t": "pass", "y": "pass"}
    np.testing.assert_allclose(outputs["y"], np.cos(2 * np.sin(X["x"])), rtol=1e-5)
