"""What the reports of all jobs share."""

import platform
from importlib.metadata import version

from onnxcheck.backends.pair import Pair
from onnxcheck.inputs.samples import Sample


def own_versions() -> dict[str, str]:
    own = {name: version(name) for name in ("onnxcheck", "onnx")}
    return own | {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}


def versions(pair: Pair) -> dict[str, dict[str, str]]:
    own = own_versions()
    return {"onnxcheck": own, "reference": pair.reference.versions, "candidate": pair.candidate.versions}


def advice(sample: Sample | None, error: str) -> str:
    if "not a registered" in error:
        return ". Give its Python kernel with --plugin, or its library with --custom-ops"
    if sample and sample.generated:
        return (
            f". These inputs were generated: {'; '.join(sample.generated)}. Give real ones with --inputs, "
            "or sizes with --dim NAME=N or --shape INPUT=1x3x224x224"
        )
    return f" (inputs: {sample.label})" if sample else ""
