"""onnxcheck's own float64 evaluator, as a backend."""

from collections.abc import Mapping, Sequence

import onnx

from onnxcheck.backends.base import Backend, Program, Session, Unsupported, Value
from onnxcheck.graph.load import load
from onnxcheck.graph.region import Region, name_of
from onnxcheck.oracle.evaluate import NoOracle, right_values


class OracleSession(Session):
    def __init__(self, region: Region) -> None:
        self._region = region

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        defaults = {
            name_of(x): x.const_value.numpy() for x in self._region.inputs if x.const_value is not None
        }
        try:
            return right_values(self._region, {**defaults, **feeds})
        except NoOracle as error:
            raise Unsupported(f"no oracle: {error}") from None


class OracleBackend(Backend):
    def __init__(self, name: str, options: Mapping[str, str], libraries: Sequence[str]) -> None:
        super().__init__(name, options, libraries)
        self.refuse_options()

    def load(self, program: Program) -> Session:
        source = onnx.load_model_from_string(program) if isinstance(program, bytes) else program
        return OracleSession(Region.whole(load(source).model))
