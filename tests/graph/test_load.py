import numpy as np
import onnx
import pytest
from helpers import ROOT, model

import onnxcheck
from onnxcheck.graph.load import load

TEXT = (ROOT / "models" / "tiny_cnn.onnxtxt").read_text()
BINARY = onnx.parser.parse_model(TEXT).SerializeToString()
SIN = "(float[2] x) => (float[2] y)", "y = Sin (x)"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("m.onnx", BINARY),
        ("m.bin", BINARY),
        ("m.onnxtxt", TEXT.encode()),
        ("m.onnx", TEXT.encode()),
        ("m.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
    ],
    ids=["binary", "other suffix", "text", "text named onnx", "from Notepad"],
)
def test_a_model_as_users_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert len(load(tmp_path / name).model.graph) == 7


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (BINARY[:200], "truncated"),
        (BINARY[:2], "truncated"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX model"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        (TEXT.replace("Relu (normed)", "Relu (normed").encode(), "not valid ONNX text"),
        (
            model(SIN[0], "y = Sin (z)").SerializeToString(),
            "nothing produces the tensor 'z', which the Sin node",
        ),
        (model(SIN[0], "a = Add (x, y) y = Sin (a)").SerializeToString(), "cycle"),
        (model(SIN[0], "y = my.Op (x)").SerializeToString(), "not imported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_is_refused_by_name_and_cause(tmp_path, data, cause):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(onnxcheck.InputError, match=f"m.onnx: .*{cause}"):
        load(tmp_path / "m.onnx")


def test_an_opset_newer_than_the_runtime():
    with pytest.raises(onnxcheck.InputError, match=r"opset 99.*newer"):
        onnxcheck.check(model(*SIN, opsets='"": 99'))


def test_unsorted_nodes_are_sorted():
    assert onnxcheck.check(model(SIN[0], "y = Sin (a) a = Cos (x)")).verdict == "pass"


def with_external_weight(folder, location):
    proto = model(SIN[0], "y = Mul (x, w)")
    weight = proto.graph.initializer.add(
        name="w", data_type=1, dims=[2], data_location=onnx.TensorProto.EXTERNAL
    )
    weight.external_data.add(key="location", value=location)
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("absent", "missing"),
        ("short", "truncated"),
        ("../secret", "outside"),
        ("link", "outside"),
        (None, "outside"),
    ],
)
def test_bad_external_data(tmp_path, location, cause):
    np.float32([1, 2]).tofile(secret := tmp_path / "secret")
    path = with_external_weight(tmp_path / "model", location or str(secret))
    path.with_name("short").write_bytes(b"1234")
    path.with_name("link").symlink_to(secret)
    with pytest.raises(onnxcheck.InputError, match=cause):
        load(path)


def test_a_model_cache_that_links_model_and_data_to_blobs(tmp_path):
    blob = with_external_weight(tmp_path / "blobs", "m.data")
    np.float32([1, 2]).tofile(tmp_path / "blobs" / "0123")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to(blob)
    (tmp_path / "snapshot" / "m.data").symlink_to(tmp_path / "blobs" / "0123")
    report = onnxcheck.check(tmp_path / "snapshot" / "m.onnx")
    assert (report.verdict, report.not_checked) == ("pass", [])
