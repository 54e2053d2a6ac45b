"""Runs an instrumented model in ONNX Runtime, and calls back for each step."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import onnx
import onnxruntime as ort
from onnx_ir import serde

from onnxcheck.backends import ort_values
from onnxcheck.backends.base import Value
from onnxcheck.backends.messages import one_line, too_new_opset
from onnxcheck.custom_ops.library import library_path
from onnxcheck.errors import InputError
from onnxcheck.graph.outline import graphs_in
from onnxcheck.graph.plan import Plan
from onnxcheck.graph.region import is_constant, name_of
from onnxcheck.jobs.check.handover import Call, Reply
from onnxcheck.jobs.check.host import Host, HostError, Preview, Visit
from onnxcheck.jobs.check.run_on import handled_by
from onnxcheck.numerics.dtypes import Array


class SessionHost(Host):
    """The ONNX Runtime session that takes care of a model's control flow, and of freeing its tensors."""

    def __init__(self, plan: Plan, instrumented: onnx.ModelProto, libraries: Sequence[str] = ()) -> None:
        """Takes over `instrumented`, the outline of the plan's instrumented model."""
        self.plan = plan
        _fill_weights(instrumented, plan)
        settings = ort.SessionOptions()
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.log_severity_level, settings.intra_op_num_threads = 4, 1
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = settings.enable_mem_reuse = False
        # Of the nodes that are ready, this order takes the first: the model's own, where tensors die soonest.
        settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        try:
            for library in (library_path(), *libraries):
                settings.register_custom_ops_library(library)
            self._session = ort.InferenceSession(
                instrumented.SerializeToString(),
                settings,
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
            )
        except Exception as error:
            raise InputError(_refusal(one_line(str(error)))) from error

    def run(
        self,
        feeds: Mapping[str, Value],
        visit: Visit,
        interrupt: Callable[[], None],
        preview: Preview | None = None,
    ) -> list[Value]:
        """Runs the session, which calls back."""
        raised: list[BaseException] = []

        def handler(call: Call, inputs: Sequence[Array]) -> Reply:
            step = self.plan.steps[call.index]
            try:
                if raised:
                    raise raised[0]
                named = dict(zip(map(name_of, step.region.inputs), inputs, strict=False))
                return Reply(visit(step, named))
            except BaseException as error:
                raised.append(error)
                raise

        def host() -> list[Value]:
            try:
                with handled_by(handler):
                    return ort_values.run(self._session, feeds)
            except Exception as error:
                raise (raised[0] if raised else HostError(one_line(str(error)))) from None

        # On a thread of its own, so that Ctrl-C arrives here and not inside a callback from C.
        with ThreadPoolExecutor(1) as pool:
            try:
                running = pool.submit(host)
                while wait([running], 0.2).not_done:  # Windows lets Ctrl-C through only between waits
                    pass
                return running.result()
            except (KeyboardInterrupt, SystemExit) as error:
                raised.append(error)
                interrupt()
                raise


def _refusal(message: str) -> str:
    runtime = f"onnxruntime {ort.__version__}"
    if opsets := too_new_opset(message):
        domain, used, latest = opsets
        return f"its {domain} opset {used} is newer than {runtime} runs; export it at opset {latest} or below"
    return f"{runtime} cannot load it: {message}"


def _fill_weights(proto: onnx.ModelProto, plan: Plan) -> None:
    """Fills in the weights that the host's own nodes read. Workers get the others from the plan."""
    hosted = {value for node in plan.hosted() for value in node.inputs}
    values = {name: value for graph in plan.model.graphs() for name, value in graph.initializers.items()}
    for graph in graphs_in(proto.graph):
        for tensor in graph.initializer:
            value = values[tensor.name]
            if tensor.data_location == onnx.TensorProto.EXTERNAL and value.const_value is not None:
                tensor.Clear()
                if value in hosted or value.is_graph_output() or not is_constant(value):
                    serde.serialize_tensor_into(tensor, value.const_value)
                else:
                    tensor.data_type, tensor.dims[:] = value.const_value.dtype, [0]
                tensor.name = name_of(value)
