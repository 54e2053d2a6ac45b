"""What `write_npz` stores comes back exactly through `--inputs`."""

import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from onnxcheck.errors import InputError
from onnxcheck.inputs.formats import read_npz
from onnxcheck.inputs.samples import gather_samples
from onnxcheck.inputs.store import write_npz
from onnxcheck.numerics import dtypes
from onnxcheck.numerics.distance import identical

TYPES = [code for code in onnx.TensorProto.DataType.values() if 0 < code <= 26 and code != 8]
FLOATS = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
NAMES = [
    "file",
    "arr_0",
    "a/b:0",
    "../up",
    "/root",
    "x.npy",
    "0.tensor.pb",
    "nul\0",
    "a\\b",
    "é\n",
    "n" * 70000,
]


def round_trip(folder, values, types):
    inputs = [helper.make_value_info(name, types[name]) for name in values]
    model = ir.from_proto(helper.make_model(helper.make_graph([], "g", inputs, [])))
    write_npz(folder / "inputs.npz", values)
    [sample] = gather_samples(model, folder / "inputs.npz")
    assert not sample.generated
    assert sample.feeds.keys() == values.keys()
    assert all(identical(value, sample.feeds[name]) for name, value in values.items())


@pytest.mark.parametrize("code", TYPES, ids=onnx.TensorProto.DataType.Name)
def test_every_bit_of_every_type(code, tmp_path):
    dtype = dtypes.from_onnx(code)
    raw = np.random.default_rng(0).integers(2 if dtype.kind == "b" else 256, size=4096, dtype=np.uint8)
    array = dtypes.unpack(raw[: dtypes.packed_size(dtype, 255)], dtype, (5, 51))
    values = {"x": array, "scalar": array[0, :1].reshape(()), "empty": array[:0]}
    round_trip(tmp_path, values, dict.fromkeys(values, helper.make_tensor_type_proto(code, None)))


def test_strings(tmp_path):
    texts = {"plain": ["", "naïve"], "nul": ["a\0", "b"], "scalar": "word", "empty": []}
    values = {name: np.array(text, object) for name, text in texts.items()}
    round_trip(tmp_path, values, dict.fromkeys(values, helper.make_tensor_type_proto(8, None)))


def test_odd_names_stay_inside_the_archive(tmp_path):
    values = {name: np.float32([number]) for number, name in enumerate(NAMES)}
    round_trip(tmp_path, values, dict.fromkeys(values, FLOATS))
    members = zipfile.ZipFile(tmp_path / "inputs.npz").namelist()
    assert not [name for name in members if name.startswith("/") or ".." in name]


def test_sequences_and_optionals(tmp_path):
    sequence = helper.make_sequence_type_proto(FLOATS)
    one, two = np.float32([1]), np.float32([[2, 3]])
    values = {"ragged": [one, two], "empty": [], "absent": None, "present": one, "both": [two]}
    optionals = [helper.make_optional_type_proto(kind) for kind in (FLOATS, FLOATS, sequence)]
    round_trip(tmp_path, values, dict(zip(values, [sequence, sequence, *optionals], strict=True)))


def test_maps(tmp_path):
    values = {"words": {"a": 0.1, "é": 2.0}, "ids": {3: "three"}, "rows": [{1: 0.5}, {2: 0.25}]}
    write_npz(tmp_path / "inputs.npz", values)
    assert read_npz(tmp_path / "inputs.npz") == values


def test_numpy_reads_ordinary_inputs(tmp_path):
    write_npz(tmp_path / "inputs.npz", {"input:0": np.arange(3), "text": np.array(["a"], object)})
    stored = np.load(tmp_path / "inputs.npz")
    assert (stored["input:0"].tolist(), stored["text"].tolist()) == ([0, 1, 2], ["a"])


def test_a_member_opens_no_other_file(tmp_path):
    tensor = onnx.TensorProto(name="x", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    with zipfile.ZipFile(tmp_path / "inputs.npz", "w") as archive:
        archive.writestr("0.tensor.pb", tensor.SerializeToString())
    with pytest.raises(InputError, match="another file"):
        read_npz(tmp_path / "inputs.npz")
