"""Providers that need a device. They run on the stand-ins of tests/devices, which act as their sources say."""

import json
import sys

import pytest
from helpers import ROOT, cli, model, program, reproduce, statuses

import onnxcheck
from onnxcheck.backends import connection, ort_wheels
from onnxcheck.backends.providers import precision_of

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"
CHAIN = model("(float[4] x) => (float[4] y)", "a = Cos (x) b = Relu (a) c = Exp (b) d = Neg (c) y = Abs (d)")


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Checks a model on a provider of the stand-in. `gpu.sessions()` is what that has been asked to load."""
    python = program(tmp_path / "python", f'PYTHONPATH={ROOT}/tests/devices exec {sys.executable} "$@"')
    monkeypatch.setenv("DEVICE_JOURNAL", str(journal := tmp_path / "journal"))

    def check(proto, backend, trouble="", **options):
        monkeypatch.setenv("DEVICE_TROUBLE", trouble)
        candidate = f"{backend}{',' if ':' in backend else ':'}python={python}"
        return onnxcheck.check(proto, candidate=candidate, search=False, **options)

    check.sessions = lambda: list(map(json.loads, journal.read_text().splitlines()))
    return check


def test_cuda_starts_with_the_libraries_from_pip(gpu):
    report = gpu(CNN, "cuda")
    assert (report.verdict, set(statuses(report).values())) == ("pass", {"pass"})


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("no-cublas", "did not start: libcublasLt.so.13: cannot open"),
        ("no-cudnn", "cuDNN is unavailable"),
        ("half-a-cudnn", "Cannot load symbol cudnn"),
        ("old-driver", "unsupported toolchain"),
        ("wrong-chip", "no kernel image"),
    ],
)
def test_a_broken_installation_gives_no_verdict(gpu, trouble, cause):
    with pytest.raises(onnxcheck.InputError, match=f"is not available: .*{cause}"):
        gpu(CNN, "cuda", trouble)


def test_an_illegal_access_is_one_finding_and_spoils_no_later_region(gpu):
    report = gpu(CHAIN, "cuda", "illegal-access")
    [finding] = report.findings
    assert (finding.kind, finding.nodes, finding.remarks) == ("error", ["b"], [])
    assert statuses(report) == dict.fromkeys("acdy", "pass") | {"b": "fail"}


def test_a_reproducer_whose_provider_does_not_start_does_not_say_that_the_fault_is_gone(
    gpu, tmp_path, monkeypatch
):
    [finding] = gpu(CHAIN, "cuda", "illegal-access", reproducers=tmp_path / "r").findings
    assert not finding.remarks
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/devices"))
    assert "illegal memory access" in reproduce(finding.reproducer).stderr
    monkeypatch.setenv("DEVICE_TROUBLE", "no-cublas")
    done = reproduce(finding.reproducer)
    assert (done.returncode, "cuda did not start" in done.stderr) == (1, True)


def test_few_sessions_stay_on_a_gpu_and_a_full_one_is_no_finding(gpu):
    body = " ".join(f"t{i + 1} = Cos (t{i})" for i in range(20))
    # The sequence keeps the regions out of batches.
    long = model("(float[4] t0) => (seq(float[4]) y)", f"{body} y = SequenceConstruct (t20)")
    assert gpu(long, "cuda").verdict == "pass"
    assert 4 < max(session["alive"] for session in gpu.sessions()) <= 9
    report = gpu(long, "cuda", "small-memory")
    assert (report.verdict, set(statuses(report).values())) == ("pass", {"pass"})


def test_a_slow_engine_build_is_no_hang_within_its_own_limit(gpu):
    one = model("(float[4] x) => (float[4] y)", "y = Cos (x)")
    assert gpu(one, "tensorrt", "slow-build", timeout=1).verdict == "pass"
    [finding] = gpu(one, "tensorrt:build=0", "slow-build", timeout=1, shrink_budget=0).findings
    assert finding.kind == "timeout"


def test_the_time_for_a_build_holds_for_the_trial_at_the_start_too(gpu, monkeypatch):
    monkeypatch.setattr(connection, "_START_TIMEOUT", 0.001)
    assert gpu(CHAIN, "tensorrt:build=60").verdict == "pass"


def test_tensorrt_is_loaded_as_it_is_deployed_and_builds_no_more_than_it_must(gpu):
    unsized = model("(float[?, 4] x) => (float[?, 4] y)", "a = Sin (x) b = Cos (a) y = Exp (b)")
    report = gpu(unsized, "tensorrt:device_id=1")
    assert (report.verdict, statuses(report)) == ("pass", {"a": "fallback", "b": "pass", "y": "pass"})
    assert len(gpu.sessions()) == 3  # the trial, the one region, and the whole model
    for session in gpu.sessions():
        (_, options), behind = session["providers"]
        assert behind == ["CUDAExecutionProvider", {"device_id": "1"}]
        assert options["trt_timing_cache_enable"] and "onnxcheck-" in options["trt_timing_cache_path"]
        assert not session["saves"]


@pytest.mark.parametrize("name", ["nv-tensorrt-rtx", "NvTensorRTRTXExecutionProvider"])
def test_a_plugin_goes_by_its_own_names(gpu, name):
    assert gpu(CHAIN, name).verdict == "pass"
    assert gpu.sessions()[0]["providers"][0][0] == "NvTensorRTRTXExecutionProvider"


def test_a_plugin_is_listed_by_a_name_that_works(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/devices"))
    assert ["nv-tensorrt-rtx", "yes"] in [line.split()[:2] for line in cli("backends").stdout.splitlines()]


@pytest.mark.parametrize(("choice", "kind"), [("npu", "NPU"), ("1", "GPU")])
def test_a_plugins_device_can_be_chosen(gpu, choice, kind):
    assert gpu(CHAIN, f"nv-tensorrt-rtx:device={choice}").versions["candidate"]["device"] == f"Acme {kind}"
    assert {session["providers"][0][1]["device"] for session in gpu.sessions()} == {kind}


def test_a_device_that_is_not_there_is_refused_with_those_that_are(gpu):
    with pytest.raises(onnxcheck.InputError, match=r"no device '7', only 0 \(Acme CPU\), 1 \(Acme GPU\)"):
        gpu(CHAIN, "nv-tensorrt-rtx:device=7")


def test_core_ml_says_what_its_placement_does_not_prove(gpu):
    assert [note.kind for note in gpu(CHAIN, "coreml").notes if "Neural Engine" in note.message] == [
        "backend"
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it is about the providers that Linux lacks")
@pytest.mark.parametrize(("name", "system"), [("dml", "Windows"), ("coreml", "macOS")])
def test_a_provider_of_another_system_is_not_offered_here(name, system):
    with pytest.raises(onnxcheck.InputError, match=f"only {system} has it.*{name}:ssh=HOST"):
        onnxcheck.check(CHAIN, candidate=name)


@pytest.mark.parametrize(
    ("name", "options", "device", "precision"),
    [
        ("cuda", "", "", "tf32"),
        ("cuda", "use_tf32=0", "", "f32"),
        ("tensorrt", "trt_int8_enable=1", "", "tf32"),
        ("tensorrt", "trt_fp16_enable=True", "", "f16"),
        ("tensorrt", "trt_fp16_enable=1 trt_bf16_enable=1", "", "bf16"),
        ("NvTensorRTRTXExecutionProvider", "", "GPU", "tf32"),
        ("migraphx", "", "", "f32"),
        ("migraphx", "migraphx_fp16_enable=1", "", "f16"),
        ("migraphx", "migraphx_bf16_enable=1", "", "bf16"),
        ("openvino", "device_type=CPU", "", "f32"),
        ("openvino", "device_type=GPU.1", "", "f16"),
        ("openvino", "device_type=GPU precision=FP32", "", "f32"),
        ("openvino", "", "NPU", "f16"),
        ("coreml", "", "", "f16"),
        ("coreml", "MLComputeUnits=CPUOnly", "", "f32"),
        ("coreml", "ModelFormat=MLProgram", "", "f32"),
        ("qnn", "backend_type=htp soc_model=60", "CPU", "f16"),
        ("qnn", "backend_path=QnnHtp.dll", "NPU", "f16"),
        ("qnn", "backend_type=cpu soc_model=60", "CPU", "f32"),
    ],
)
def test_each_providers_precision(name, options, device, precision):
    assert precision_of(name, dict(option.split("=") for option in options.split()), device) == precision


def test_calibrated_int8_is_refused_since_nothing_bounds_it(gpu):
    with pytest.raises(onnxcheck.InputError, match="computes float32 in int8"):
        gpu(CHAIN, "tensorrt:trt_int8_enable=1,trt_int8_calibration_table_name=table")


@pytest.fixture
def install(tmp_path):
    """Leaves the record of a wheel, as pip does, in a folder for PYTHONPATH."""

    def record(wheel, file="onnxruntime/__init__.py"):
        (folder := tmp_path / f"{wheel}.dist-info").mkdir()
        (folder / "RECORD").write_text(f"{file},sha256=,0\n")
        (folder / "METADATA").write_text(f"Name: {wheel.partition('-')[0]}\n")

    return record


def test_wheels_that_overwrote_each_other_are_recognised(install, tmp_path, monkeypatch):
    install("onnxruntime-1.32.0"), install("onnxruntime_gpu-1.31.0")
    install("onnxruntime_qnn-2.7.0", "onnxruntime_qnn/__init__.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = cli("check", CNN, "--candidate", "migraphx")
    assert done.returncode == 2
    assert "pip uninstall --yes onnxruntime && " in done.stderr
    assert done.stderr.endswith("pip install --force-reinstall --no-deps onnxruntime-gpu==1.31.0\n")
    assert "note[backend]: onnxruntime and onnxruntime-gpu have" in cli("check", CNN, "--no-search").stdout


def test_a_wheel_whose_files_went_with_another_is_recognised(install, tmp_path, monkeypatch):
    install("onnxruntime_gpu-1.31.0")
    (tmp_path / "onnxruntime.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = cli("check", CNN)
    assert (done.returncode, "onnxruntime-gpu has lost its files" in done.stderr) == (2, True)


def test_a_sound_environment_has_no_clash():
    assert ort_wheels.clash() == ""


def test_a_build_requires_the_runtime_that_is_installed(install, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from building.runtime import other_wheel_in

    install("onnxruntime-1.32.0"), install("onnxruntime_qnn-2.7.0", "onnxruntime_qnn/__init__.py")
    assert other_wheel_in([str(tmp_path)]) == ""
    install("onnxruntime_gpu-1.31.0")
    assert other_wheel_in([f"{tmp_path}/"]) == "onnxruntime-gpu"
