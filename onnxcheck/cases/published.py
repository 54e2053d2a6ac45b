"""The node cases of the installed onnx package."""

import importlib
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxcheck.cases.case import Answer, Case, CaseData
from onnxcheck.cases.sketch import type_name

PREFIX = "onnx/"
_PACKAGE = "onnx.backend.test.case.node"

#: Gives a pool of new processes, or None.
Helpers = Callable[[], AbstractContextManager[Executor | None]]

_made: list[Case] = []


def published_cases(helpers: Helpers = nullcontext) -> list[Case]:
    """Returns the cases. The first call takes seconds, since onnx computes them as their modules are imported."""
    if not _made:
        with helpers() as pool:
            parts = list(pool.map(_of_module, _modules())) if pool else [_of_all_modules()]
        _made[:] = (case for part in parts for case in part)
    return list(_made)


def _modules() -> list[str]:
    """Lists them without an import of their package, which only the helpers need."""
    folder = Path(onnx.__file__).parent.joinpath(*_PACKAGE.split(".")[1:])
    return [f"{_PACKAGE}.{module.name}" for module in pkgutil.iter_modules([str(folder)])]


def _of_module(name: str) -> list[Case]:
    """Returns the cases that a module adds to onnx's list, in a process that has not imported it before."""
    from onnx.backend.test.case.node import _NodeTestCases as tests
    from onnx.backend.test.case.utils import import_recursive

    known = len(tests)
    with warnings.catch_warnings(action="ignore"):
        if hasattr(module := importlib.import_module(name), "__path__"):
            import_recursive(module)
    return list(_as_cases(tests[known:]))


def _of_all_modules() -> list[Case]:
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()  # onnx seeds the global generator
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    np.random.set_state(state)
    return list(_as_cases(tests))


def _as_cases(tests: Sequence[Any]) -> Iterator[Case]:
    op_types = {test.name: test.model.graph.node[0].op_type for test in tests if test.model.graph.node}
    for test in tests:
        graph, stem = test.model.graph, re.sub(r"_expanded(_ver\d+)?$", "", test.name)
        op_type = op_types[stem] if stem == test.name else f"pattern:{op_types[stem]}_expanded"
        opsets = {x.domain.removeprefix("ai.onnx"): x.version for x in test.model.opset_import}
        opset = opsets.get("", max(opsets.values(), default=0))
        code = next(
            (code for x in (*graph.input, *graph.output) if (code := x.type.tensor_type.elem_type)), 1
        )
        dtype = type_name(onnx.helper.tensor_dtype_to_np_dtype(code))
        inputs, outputs = test.data_sets[0]
        build = partial(_build, test.model, inputs, outputs, test.atol, test.rtol)
        yield Case(PREFIX + test.name, op_type, dtype, opset, build)


def _build(model: onnx.ModelProto, inputs: Any, outputs: Any, atol: float, rtol: float) -> CaseData:
    feeds = {info.name: _plain(value) for info, value in zip(model.graph.input, inputs, strict=False)}
    return CaseData(model, feeds, Answer(_plain(list(outputs)), atol, rtol))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    array = None if value is None else np.asarray(value)
    return array.astype(object) if array is not None and array.dtype.kind == "U" else array
