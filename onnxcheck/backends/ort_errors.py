"""Tells ONNX Runtime's errors apart: an op that it lacks, a broken installation, a full device, or a fault."""

from __future__ import annotations

import re

from onnxcheck.backends.base import Unsupported, Unusable

_NO_KERNEL = re.compile(
    r"NOT_IMPLEMENTED|is not a registered function/op|No Op registered for|not supported|[Uu]nsupported"
    r"|not (yet )?(been )?implemented|only support(s|ed)? |does(n't| not) support|ValidateOpsetForDomain"
    r"|Only .* are supported|Provider type for .* is not set"  # the second, where a plugin is the provider
    r"|TensorRT input: .* has no shape specified"  # where it has declined the node before
    r"|ERROR_CODE: 9,"  # NOT_IMPLEMENTED, as a browser says it
)
# Libraries are loaded when a node first needs them, and CUDA calls the lack of one NOT_IMPLEMENTED.
_BROKEN = re.compile(
    r"cuDNN is unavailable|cannot open shared object file|dlopen failed|LoadLibrary failed|Library not loaded"
    r"|Failed to load (shared )?library|SUBLIBRARY_LOADING_FAILED|SUBLIBRARY_VERSION_MISMATCH"
    r"|unsupported toolchain|no kernel image is available|driver version is insufficient"
)
_FULL = re.compile(r"out of memory|OutOfMemory|_ALLOC_FAILED|Failed to allocate memory|E_OUTOFMEMORY")


def classified(error: Exception, *, on_device: bool) -> Exception:
    """Returns the exception to raise in place of one of the runtime's. The CPU provider loads no libraries."""
    if on_device and _BROKEN.search(str(error)):
        return Unusable(str(error))
    return Unsupported(str(error)) if _NO_KERNEL.search(str(error)) else error


def is_out_of_memory(error: Exception) -> bool:
    return bool(_FULL.search(str(error)))
