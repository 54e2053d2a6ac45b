import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", OPENBLAS_NUM_THREADS="1")
# So that the command line finds the faulty backend too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_idle_workers():
    """Other tests count processes."""
    yield
    from onnxcheck.backends.spares import end_idle_workers

    end_idle_workers()
