"""Tunes the process of the command line, which is ours alone. Importing onnxcheck does none of this."""

import ctypes
import gc
import importlib
import logging
import os
import sys
from types import ModuleType
from typing import Any

# onnx-ir imports these for arithmetic on dimensions, which we never do. They are a third of all import time.
# If a release of onnx-ir needs them sooner, or renames its module, they simply load as usual.
_DEFERRED = ("sympy", "onnx_ir._symbolic_shapes")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of mallopt


class _Deferred(ModuleType):
    """Stands for a module until one of its attributes is read. LazyLoader would load at any `import`."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def _keep_freed_memory() -> None:
    """Has glibc reuse the memory of large arrays. By default it gives that back, and each page faults again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 64 << 20)


def tune() -> None:
    # The workers need the other cores, and BLAS threads that compete with them spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _keep_freed_memory()
    gc.set_threshold(200_000, 20)  # modules and graphs are many small objects that last
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # what it warns of, loading refuses in one message
    for name in _DEFERRED:
        sys.modules.setdefault(name, _Deferred(name))
