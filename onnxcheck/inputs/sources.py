"""Sorts the `--inputs` arguments into samples, and matches their values to input names."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onnxcheck.errors import InputError
from onnxcheck.inputs import formats
from onnxcheck.inputs.convert import convert
from onnxcheck.inputs.maps import with_maps
from onnxcheck.inputs.signature import Input, Shape, Value, listed, look_up

OneSource = Mapping[str, Any] | str | os.PathLike[str]
InputSource = OneSource | Sequence[OneSource] | None
Reader = Callable[[], dict[str, Value]]


def source_files(inputs: InputSource) -> list[Path]:
    """Every file that `inputs` reads."""
    paths = [_split(source)[1] for source in _each(inputs) if not isinstance(source, Mapping)]
    samples = [sample for path in paths for sample in _samples_at(path)]
    return [file for sample in samples for file in (_protos(sample) if sample.is_dir() else [sample])]


def open_sources(
    inputs: InputSource, signature: dict[str, Input], shapes: Mapping[str, Shape]
) -> tuple[list[tuple[str, Reader]], dict[str, Value]]:
    """A label and a reader for each sample, and the values given one by one, which all samples share."""
    samples: list[tuple[str, Reader]] = []
    shared: dict[str, Value] = {}
    sources = _each(inputs)
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            label = f"sample {number}" if len(sources) > 1 else "inputs"
            samples.append((label, partial(_matched, source, signature, label)))
            continue
        name, path = _split(source)
        if name is None and path.suffix.lower() not in (".npy", ".pb", ".bin", ".raw"):
            samples += [found for sample in _samples_at(path) for found in _open(sample, signature)]
            continue
        declared = _only_input(signature, path) if name is None else look_up(signature, name, str(source))
        if declared.name in shared:
            raise InputError(f"{source}: input {declared.name!r} is given twice")
        value = _read_one(path, declared, shapes.get(declared.name))
        shared[declared.name] = convert(value, declared, str(path))
    return samples, shared


def _each(inputs: InputSource) -> list[OneSource]:
    if inputs is None:
        return []
    sources: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    for source in sources:
        if not isinstance(source, Mapping | str | os.PathLike):
            raise InputError(f"inputs: expected a path or a dict of arrays, got {type(source).__name__}")
        if isinstance(source, str) and not source.rpartition("=")[2] and not os.path.lexists(source):
            raise InputError(f"--inputs {source!r}: the path is empty")
    return sources


def _split(source: str | os.PathLike[str]) -> tuple[str | None, Path]:
    """Splits NAME=PATH. Both halves may contain '=', so a file that exists decides."""
    if not isinstance(source, str) or "=" not in source or os.path.lexists(source):
        return None, Path(source)
    # A shell does not expand the tilde in NAME=~/file.
    splits = [
        (source[: sign.start()], os.path.expanduser(source[sign.end() :]))  # noqa: PTH111 (never raises)
        for sign in re.finditer("=", source)
    ]
    name, path = next((split for split in splits if os.path.lexists(split[1])), splits[0])
    return name, Path(path)


def _samples_at(path: Path) -> list[Path]:
    try:
        if not path.is_dir() or _protos(path):
            return [path]
        found = [
            child
            for child in path.iterdir()
            if not child.name.startswith(".")
            and (child.suffix.lower() == ".npz" or re.fullmatch(r"test_data_set_\d+|\d+\.json", child.name))
        ]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if not found:
        raise InputError(f"{path}: the folder has no .npz file, input_K.pb file or test_data_set_N folder")
    return sorted(found, key=_natural)


def _protos(folder: Path) -> list[Path]:
    return sorted(
        (file for file in folder.glob("*.pb") if re.fullmatch(r"input_\d+", file.stem)), key=_natural
    )


def _natural(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _open(path: Path, signature: dict[str, Input]) -> Iterator[tuple[str, Reader]]:
    if path.is_dir():
        yield str(path), partial(_read_test_data, path, signature)
    elif path.suffix.lower() == ".npz":
        yield str(path), partial(_read_archive, path, signature)
    elif path.suffix.lower() == ".json":
        iterations = formats.read_polygraphy(path)
        if not iterations or not all(iterations):
            raise InputError(f"{path}: holds no arrays")
        for index, arrays in enumerate(iterations):
            label = f"{path}[{index}]" if len(iterations) > 1 else str(path)
            yield label, partial(_matched, arrays, signature, label)
    elif path.exists():
        raise InputError(
            f"{path}: expected a .npz or .json file or a folder; for one input, write NAME={path}"
        )
    else:
        raise InputError(f"{path}: no such file or folder")


def _matched(values: Mapping[str, object], signature: dict[str, Input], origin: str) -> dict[str, Value]:
    return {name: convert(value, look_up(signature, name, origin), origin) for name, value in values.items()}


def _read_archive(path: Path, signature: dict[str, Input]) -> dict[str, Value]:
    arrays = formats.read_npz(path)
    if not arrays:
        raise InputError(f"{path}: holds no arrays")
    unnamed = [f"arr_{index}" for index in range(len(arrays))]  # what np.savez calls positional arrays
    if arrays.keys() == set(unnamed) - signature.keys():
        arrays = {_at(index, signature, path).name: arrays[key] for index, key in enumerate(unnamed)}
    return _matched(with_maps(arrays, signature), signature, str(path))


def _read_test_data(folder: Path, signature: dict[str, Input]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    plain = not any(x.sequence or x.optional or x.key_dtype is not None for x in signature.values())
    for file in _protos(folder):
        # Many test folders leave their tensors unnamed, or name them after an earlier export.
        declared = signature.get(formats.read_proto_name(file)) if plain else None
        declared = declared or _at(int(file.stem.removeprefix("input_")), signature, file)
        if declared.name in values:
            raise InputError(f"{file}: input {declared.name!r} is given twice")
        values[declared.name] = convert(formats.read_proto(file, declared), declared, str(file))
    if not values:
        raise InputError(f"{folder}: the folder has no input_K.pb file")
    return values


def _read_one(path: Path, declared: Input, shape: Shape | None) -> object:
    match path.suffix.lower():
        case ".npy":
            return formats.read_npy(path)
        case ".pb":
            return formats.read_proto(path, declared)
        case ".bin" | ".raw":
            return formats.read_raw(path, declared, shape)
    raise InputError(f"{path}: the file for input {declared.name!r} must be .npy, .pb, or raw .bin or .raw")


def _at(index: int, signature: dict[str, Input], origin: Path) -> Input:
    required = [declared for declared in signature.values() if declared.required]
    if index >= len(required):
        names = listed(declared.name for declared in required)
        raise InputError(f"{origin}: more values than the model has inputs, which are {names}")
    return required[index]


def _only_input(signature: dict[str, Input], path: Path) -> Input:
    names = [name for name, declared in signature.items() if declared.required]
    if len(names) != 1:
        raise InputError(f"{path}: say which input this is, as NAME={path}; the inputs are {listed(names)}")
    return signature[names[0]]
