"""Users' files give the values that they hold, or one InputError."""

import base64
import io
import json
import zipfile
from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from onnxcheck.errors import InputError
from onnxcheck.inputs import signature
from onnxcheck.inputs.samples import gather_samples, source_files

X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4


def build(inputs="float[N,3] x", body="y = Identity(x)"):
    return ir.from_onnx_text(
        f'<ir_version: 10, opset_import: ["": 21]> m ({inputs}) => (float[] y) {{ {body} }}'
    )


def read(source, inputs="float[N,3] x", **options):
    (sample,) = gather_samples(build(inputs), source, **options)
    return sample.feeds["x"]


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def polygraphy(*arrays):
    texts = [base64.b64encode(saved(np.save, array)).decode() for array in arrays]
    return json.dumps([{"x": {"array": text, "polygraphy_class": "ndarray"}} for text in texts]).encode()


def header(shape):
    return saved(
        np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )


def proto(array, name=None):
    return numpy_helper.from_array(array, name).SerializeToString()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the file of an --inputs argument, and returns the argument."""
    monkeypatch.chdir(tmp_path)

    def write(argument, content):
        path = tmp_path / argument.removeprefix("x=")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return argument.partition("/")[0]

    return write


FILES = {
    "named.npz": saved(np.savez, x=X),
    "UNNAMED.NPZ": saved(np.savez_compressed, X),
    "float64.npz": saved(np.savez, x=X.astype("f8")),
    "big-endian.npz": saved(np.savez, x=X.astype(">f4")),
    "fortran.npz": saved(np.savez, x=np.asfortranarray(X)),
    "lr=0.1.npz": saved(np.savez, x=X),
    "x=données a=1.npy": saved(np.save, X),
    "x=bfloat16.npy": saved(np.save, X.astype(ml_dtypes.bfloat16)),
    "only.npy": saved(np.save, X),
    "x=raw.bin": X.tobytes(),
    "x=tensor.pb": proto(X),
    "test_data_set_0/input_0.pb": proto(X, "an older name"),
    "inputs.json": polygraphy(X),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_array(write, name):
    x = read(write(name, FILES[name]))
    np.testing.assert_array_equal(x, X, strict=True)
    assert x.flags.c_contiguous and x.dtype.isnative


@pytest.mark.parametrize("name", FILES)
def test_damaged_files_raise_nothing_but_input_errors(write, name):
    content, rng = FILES[name], np.random.default_rng(0)
    with pytest.raises(InputError):
        read(write(name, content[:-1]))
    for _ in range(60):
        damaged = bytearray(content[: rng.integers(1, 3 * len(content))])
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        with suppress(InputError):
            assert read(write(name, damaged)).dtype == np.float32


external = onnx.TensorProto(dims=[2, 3], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
BAD = {
    "wrong-name.npz": (saved(np.savez, a=X), "no input 'a'; its inputs are 'x'"),
    "wrong-shape.npz": (saved(np.savez, x=X.T), r"'x' has shape \[3,2\].*\[N,3\]"),
    "wrong-rank.npz": (saved(np.savez, x=X[0]), r"'x' has shape \[3\]"),
    "too-many.npz": (saved(np.savez, X, X), "more values"),
    "nothing.npz": (saved(np.savez), "no arrays"),
    "objects.npz": (saved(np.savez, x=np.array([{}])), "pickle"),
    "text.npz": (saved(np.savez, x=X.astype(str)), "type string"),
    "empty.npz": (b"", "empty.npz"),
    "pointer.npz": (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    "x=absurd.npy": (header((10**12, 3)), "2 GiB"),
    "x=hollow.npy": (header((10**7, 3)), "header promises"),
    "x=short.bin": (X.tobytes()[:-4], "20 bytes"),
    "x=external.pb": (external.SerializeToString(), "another file"),
    "x=table.csv": (b"1,2,3", "must be .npy"),
    "table.csv": (b"1,2,3", "expected a .npz"),
    "torch.json": (b'[{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]', "pickle"),
    "other.json": (b'{"x": [[1, 2, 3]]}', "not an array"),
    "deep.json": (b"[" * 100_000, "deep.json"),
    "folder/notes.txt": (b"", "folder has no"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused_with_the_cause(write, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=message):
        read(write(name, content))


@pytest.mark.parametrize(
    "source", ["absent.npz", "x=absent.npy", "absent", "", "x=", "a" * 5000, "a\0", X, [3]]
)
def test_bad_sources(source):
    with pytest.raises(InputError):
        read(source)


def test_an_archive_is_refused_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(signature, "MAX_SAMPLE_BYTES", 1 << 16)
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(1 << 20))
    with pytest.raises(InputError, match="limit"):
        read(tmp_path / "bomb.npz")


def test_raw_data_needs_a_shape_for_two_unknown_dimensions(write):
    source = write("x=raw.bin", X.tobytes())
    assert read(source, "float[N,M] x", shapes={"x": (3, 2)}).shape == (3, 2)
    with pytest.raises(InputError, match="--shape x="):
        read(source, "float[N,M] x")


def test_raw_int4_is_packed(write):
    assert read(write("x=raw.bin", b"\xf1\x07"), "int4[3] x").tolist() == [1, -1, 7]


@pytest.mark.parametrize("kind", ["bfloat16", "float8e4m3fn", "int4"])
def test_narrow_types_survive_np_save(write, kind):
    array = np.array([1, -2, 3]).astype(ir.DataType[kind.upper()].numpy())
    np.testing.assert_array_equal(
        read(write("x=a.npy", saved(np.save, array)), f"{kind}[3] x"), array, strict=True
    )


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("int32", [1.0, -2.0], [1, -2]),
        ("bool", [0, 1], [False, True]),
        ("float16", [0.1, np.inf], [np.float16(0.1), np.inf]),
        ("bfloat16", np.array([np.nan, 0.5], "f4"), [np.nan, 0.5]),
        ("uint4", [0, 15], [0, 15]),
    ],
)
def test_conversions(kind, given, expected):
    x = read({"x": given}, f"{kind}[2] x")
    assert x.dtype == ir.DataType[kind.upper()].numpy()
    np.testing.assert_array_equal(x.astype(float), expected)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("int32", 2**31),
        ("int32", 0.5),
        ("int64", np.nan),
        ("int64", 2.0**63),
        ("uint64", -1),
        ("int4", 8),
        ("bool", 2),
        ("float", 2**24 + 1),
        ("double", 2**53 + 1),
        ("float", 1j),
        ("float16", 1e6),
        ("float16", np.float32(0.1)),
        ("float8e4m3fn", 1e3),
        ("complex64", np.int32(2**24 + 1)),
        ("string", 1),
        ("string", b"\xff"),
        ("float", None),
        ("float", [[1], [2, 3]]),
    ],
)
def test_a_conversion_never_changes_a_value(kind, given):
    with pytest.raises(InputError, match="'x'"):
        read({"x": given}, f"{kind} x")


def test_strings_become_str_objects():
    x = read({"x": np.array(["né".encode(), b"b"])}, "string[2] x")
    assert x.dtype == object and x.tolist() == ["né", "b"]


def test_sequences_and_optionals(write):
    sequence = numpy_helper.from_list([X, X[:1]]).SerializeToString()
    assert [part.shape for part in read(write("x=s.pb", sequence), "seq(float[N,3]) x")] == [(2, 3), (1, 3)]
    optional = numpy_helper.from_optional(X).SerializeToString()
    np.testing.assert_array_equal(read(write("x=o.pb", optional), "optional(float[N,3]) x"), X)
    assert read({"x": None}, "optional(float[N,3]) x") is None


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("d/s{}.npz", lambda x: saved(np.savez, x=x)),
        ("d/test_data_set_{}/input_0.pb", proto),
        ("d/{}.json", polygraphy),
    ],
)
def test_a_folder_holds_several_samples_in_natural_order(write, name, encode):
    for number in (10, 2):
        write(name.format(number), encode(X + number))
    assert [sample.feeds["x"][0, 0] for sample in gather_samples(build(), "d")] == [2, 10]
    assert [str(file) for file in source_files(["d", {"x": X}])] == [name.format(2), name.format(10)]


def test_named_files_and_generated_values_complete_each_sample(write):
    model = build("float[N,3] a, float[3] x, float[N] c")
    sources = [write("x=x.npy", saved(np.save, X[0])), {"a": X}, write("b.npz", saved(np.savez, a=X[:1]))]
    samples = gather_samples(model, sources)
    assert [sample.label for sample in samples] == ["sample 2", "b.npz"]
    assert [{name: len(value) for name, value in sample.feeds.items()} for sample in samples] == [
        {"a": 2, "x": 3, "c": 2},
        {"a": 1, "x": 3, "c": 1},
    ]
    with pytest.raises(InputError, match="gives too"):
        gather_samples(model, [sources[0], {"x": X[0]}])


def test_a_bad_last_sample_is_refused_at_once(write):
    with pytest.raises(InputError, match=r"inputs.json\[2\]"):
        gather_samples(build(), write("inputs.json", polygraphy(X, X, X.T)))


def test_an_initializer_is_fed_only_when_given():
    model = build("float[3] x = {1, 2, 3}, float[3] z")
    assert gather_samples(model)[0].feeds.keys() == {"z"}
    assert gather_samples(model, {"x": X[0]})[0].feeds.keys() == {"x", "z"}


def test_sizes_of_one_symbol_may_differ_only_where_the_model_runs():
    given = {"a": np.ones(2), "b": np.ones(3)}
    assert gather_samples(build("float[N] a, float[N] b", "y = Concat<axis=0>(a, b)"), given)
    with pytest.raises(InputError, match="'N' is 2 in 'a' but 3 in 'b'"):
        gather_samples(build("float[N] a, float[N] b", "y = Add(a, b)"), given)
