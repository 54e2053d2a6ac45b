"""The reference evaluator of the onnx package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import RuntimeImplementationError

from onnxcheck.backends.base import Backend, Program, Session, Unsupported, Value


class OnnxReferenceSession(Session):
    def __init__(self, model: onnx.ModelProto) -> None:
        try:
            self._evaluator = ReferenceEvaluator(model)
        except (NotImplementedError, RuntimeImplementationError, RuntimeError) as error:
            # Loading only looks up an implementation for each node.
            raise Unsupported(str(error).splitlines()[0]) from None

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        try:
            return list(self._evaluator.run(None, dict(feeds)))
        except (NotImplementedError, ImportError) as error:
            raise Unsupported(str(error)) from None


class OnnxReferenceBackend(Backend):
    def __init__(self, name: str, options: Mapping[str, str], libraries: Sequence[str]) -> None:
        super().__init__(name, options, libraries)
        self.refuse_options()

    def versions(self) -> dict[str, str]:
        return {"onnx": onnx.__version__}

    def load(self, program: Program) -> Session:
        return OnnxReferenceSession(
            onnx.load_model_from_string(program) if isinstance(program, bytes) else onnx.load(program)
        )
