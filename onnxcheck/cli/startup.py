"""Settings that only suit a process which is ours alone."""

import gc
import logging
import os


def tune() -> None:
    # The workers need the other cores, and BLAS threads that compete with them spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000, 20)  # modules and graphs are many small objects that last
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # what it warns of, loading refuses in one message
