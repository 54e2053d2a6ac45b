"""Tunes the process of the command line, which is ours alone. Importing onnxcheck does none of this."""

import gc
import importlib
import logging
import os
import sys
from types import ModuleType
from typing import Any

from onnxcheck import heap

# onnx-ir imports these for arithmetic on dimensions, which we never do. They are a third of all import time.
# If a release of onnx-ir needs them sooner, or renames its module, they simply load as usual.
_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(ModuleType):
    """Stands for a module until one of its attributes is read. LazyLoader would load at any `import`."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def tune() -> None:
    # The workers need the other cores, and BLAS threads that compete with them spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    heap.keep_freed_memory()
    gc.set_threshold(200_000, 20)  # modules and graphs are many small objects that last
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # what it warns of, loading refuses in one message
    for name in _DEFERRED:
        sys.modules.setdefault(name, _Deferred(name))
