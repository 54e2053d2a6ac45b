"""Which generator serves which op, and the cases that follow from that and from the op's schemas."""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnxcheck.cases import ops
from onnxcheck.cases.case import Case, CaseData
from onnxcheck.cases.draw import FLAVOURS
from onnxcheck.cases.sketch import (
    OTHER_DOMAINS_OPSET,
    STANDARD_DOMAINS,
    Sketch,
    allowed_types,
    is_foreign,
    type_name,
)
from onnxcheck.numerics.dtypes import is_float, is_integer

Generate = Callable[[Sketch], None]

_OLDEST = 7  # before it, broadcasting had other rules
_COMMON = ("float32", "uint8", "int8", "int32", "int64", "float16", "float64", "bool", "object")


@dataclass(frozen=True)
class Generator:
    generate: Generate
    rounds: int
    flavours: Sequence[str]
    types: Sequence[str] | str
    since: int


_GENERATORS: dict[str, Generator] = {}


def generates(
    *op_types: str,
    rounds: int = 1,
    without: Sequence[str] = (),
    types: Sequence[str] | str = "",
    since: int = 0,
) -> Callable[[Generate], Generate]:
    """Registers a function that adds one node to a sketch.

    `rounds` grows with the op's combinations of attributes. `without` lists flavours that make no sense for
    it. `types` names the type constraint to sweep, or lists types where the schema cannot tell them.
    """

    def register(generate: Generate) -> Generate:
        flavours = [flavour for flavour in FLAVOURS if flavour not in without]
        _GENERATORS.update(dict.fromkeys(op_types, Generator(generate, rounds, flavours, types, since)))
        return generate

    return register


def generated_cases(depth: int = 1) -> Iterator[Case]:
    """The op's main type gets every round at every version. The other types get every flavour where they enter
    the op and in its newest version, and the common ones a plain case in between."""
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    history = _versions()
    for op_type, generator in sorted(_GENERATORS.items()):
        opsets, seen = history.get(op_type, [OTHER_DOMAINS_OPSET] * is_foreign(op_type)), set[str]()
        for opset in (opset for opset in opsets if opset >= generator.since):
            types = _types(op_type, opset, generator)
            main = next((name for name in _COMMON if name in types), "")
            for name, dtype in types.items():
                flavours = [flavour for flavour in generator.flavours if _suits(flavour, dtype)]
                rounds = generator.rounds + 1 if name == main else 1
                if name != main and name in seen and opset != opsets[-1]:
                    flavours = flavours[: name in _COMMON]
                elif name not in _COMMON:
                    flavours = [flavour for flavour in flavours if flavour in ("wide", "extreme", "special")]
                for flavour in flavours or generator.flavours[: name not in seen]:
                    for number in range(rounds * depth):
                        key = f"{op_type}-{opset}/{type_name(dtype)}/{flavour}.{number}"
                        build = partial(_build, generator.generate, key, op_type, opset, dtype, flavour)
                        yield Case(key, op_type.rpartition(".")[2], type_name(dtype), opset, build)
            seen.update(types)


def _build(generate: Generate, *arguments: Any) -> CaseData:
    generate(sketch := Sketch(*arguments))
    return sketch.finish()


def _versions() -> dict[str, list[int]]:
    """For each op, the opsets of its domain at which it changed."""
    versions = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain in STANDARD_DOMAINS and not schema.deprecated:
            oldest = 1 if schema.domain else _OLDEST
            versions[f"{schema.domain}.{schema.name}".lstrip(".")].add(max(schema.since_version, oldest))
    return {op_type: sorted(opsets) for op_type, opsets in versions.items()}


def _types(op_type: str, opset: int, generator: Generator) -> dict[str, np.dtype[Any]]:
    if isinstance(generator.types, str):
        return {dtype.name: dtype for dtype in allowed_types(op_type, opset, generator.types)}
    return {name: np.dtype(name) for name in generator.types}


def _suits(flavour: str, dtype: np.dtype[Any]) -> bool:
    if flavour == "special":
        return is_float(dtype)
    return is_float(dtype) or is_integer(dtype) or flavour not in ("ties", "extreme")
