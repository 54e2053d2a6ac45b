"""Gives the ONNX Runtime of a worker the providers of a GPU, which behave as their sources say and run on the CPU.

A Python with this folder on its path imports it at start. The environment chooses what goes wrong:

    DEVICE_TROUBLE  no-cublas, no-cudnn, half-a-cudnn, old-driver, wrong-chip, illegal-access, small-memory or
                    slow-build
    DEVICE_JOURNAL  a file that gets a line of JSON for each session

Every Sin is declined by TensorRT, and every Relu is where an illegal access happens.
"""

import json
import os
import sys
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime as ort

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
TROUBLE = os.environ.get("DEVICE_TROUBLE")
BUILD_SECONDS, SESSIONS_THAT_FIT = 3, 4
RealSession, real_devices = ort.InferenceSession, ort.get_ep_devices
state = SimpleNamespace(is_preloaded=False, is_spoilt=False, alive=weakref.WeakSet(), plugins=[], chosen=None)


def failure(status, text):
    return RuntimeError(f"[ONNXRuntimeError] : {status} : {text}")


class Session:
    def __init__(self, program, settings, providers=None, **others):
        self.graph = (onnx.load_model_from_string if isinstance(program, bytes) else onnx.load)(program).graph
        self.ops = {node.op_type for node in self.graph.node}
        self.is_trial = not self.graph.node[0].name
        providers = providers or [state.chosen]
        self.providers = [name for name, _ in providers]
        if self.providers[0] in (CUDA, TENSORRT) and (TROUBLE == "no-cublas" or not state.is_preloaded):
            if settings.log_severity_level <= 3:
                library = "libcublasLt.so.13: cannot open shared object file: No such file or directory"
                print(
                    f"\x1b[1;31m [E:onnxruntime:Default, provider_bridge_ort.cc:2359] {library}",
                    file=sys.stderr,
                )
            self.providers = [CPU]
        if self.providers != [CPU]:
            self.load_on_device(settings, providers)
        self.inner = RealSession(program, settings, providers=[CPU], **others)

    def load_on_device(self, settings, providers):
        self.check_device()
        if TROUBLE == "small-memory" and len(state.alive) >= SESSIONS_THAT_FIT:
            raise failure("1 : FAIL", "CUDA failure 2: out of memory ; GPU=0")
        state.alive.add(self)
        if journal := os.environ.get("DEVICE_JOURNAL"):
            entry = {
                "providers": providers,
                "alive": len(state.alive),
                "saves": bool(settings.optimized_model_filepath),
            }
            with Path(journal).open("a") as file:
                print(json.dumps(entry), file=file)
        if self.providers[0] == TENSORRT:
            if settings.optimized_model_filepath:
                raise failure("1 : FAIL", "Unable to serialize model as it contains compiled nodes.")
            dims = [dim for x in self.graph.input for dim in x.type.tensor_type.shape.dim]
            if "Sin" in self.ops and not all(dim.WhichOneof("value") for dim in dims):
                raise failure(
                    "1 : FAIL", "TensorRT input: x has no shape specified. Please run shape inference"
                )

    def check_device(self):
        if state.is_spoilt:
            raise failure("1 : FAIL", "CUDA failure 700: an illegal memory access was encountered ; GPU=0")

    def run(self, names, feeds):
        if self.providers != [CPU]:
            self.run_on_device()
        return self.inner.run(names, feeds)

    def run_on_device(self):
        state.is_spoilt |= TROUBLE == "illegal-access" and "Relu" in self.ops and not self.is_trial
        self.check_device()
        if TROUBLE == "wrong-chip":
            raise failure("1 : FAIL", "CUDA error: no kernel image is available for execution on the device")
        if TROUBLE == "no-cudnn" and "Conv" in self.ops:
            text = (
                "cuDNN is unavailable or disabled for CUDA Execution Provider: dlopen failed for libcudnn.so"
            )
            raise failure("9 : NOT_IMPLEMENTED", text)
        if TROUBLE == "half-a-cudnn" and "Conv" in self.ops:
            print("Invalid handle. Cannot load symbol cudnnCreateTensorDescriptor", flush=True)
            os.abort()
        if TROUBLE == "old-driver" and "Softmax" in self.ops:
            raise failure(
                "1 : FAIL", "CUDA error: the provided PTX was compiled with an unsupported toolchain."
            )
        if TROUBLE == "slow-build" and not self.is_trial and not hasattr(self, "engine"):
            self.engine = time.sleep(BUILD_SECONDS)

    def get_providers(self):
        return self.providers

    def get_inputs(self):
        return self.inner.get_inputs()

    def get_outputs(self):
        return self.inner.get_outputs()

    def get_provider_graph_assignment_info(self):
        def place(node):
            is_declined = self.providers[0] == TENSORRT and node.op_type == "Sin"
            return [*self.providers, CPU][is_declined]

        return [SimpleNamespace(ep_name=place(node), get_nodes=[node].copy) for node in self.graph.node]


def register(name, library):
    """The devices are named after the registration, as QNN's are."""
    for kind in ("CPU", "GPU", "NPU"):
        hardware = SimpleNamespace(type=SimpleNamespace(name=kind), vendor="Acme")
        state.plugins.append(SimpleNamespace(ep_name=name, device=hardware))


def choose(settings, devices, options):
    [device] = devices
    state.chosen = device.ep_name, {**options, "device": device.device.type.name}


def preload():
    state.is_preloaded = True


ort.InferenceSession, ort.preload_dlls, ort.register_execution_provider_library = Session, preload, register
ort.SessionOptions.add_provider_for_devices = choose
ort.get_available_providers = [TENSORRT, CUDA, "CoreMLExecutionProvider", CPU].copy
ort.get_ep_devices = lambda: [*real_devices(), *state.plugins]
