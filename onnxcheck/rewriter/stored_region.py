"""The stored form of a region, and of the model around it. See docs/formats.md."""

import base64

import onnx
from google.protobuf.message import DecodeError

from onnxcheck.errors import InputError
from onnxcheck.graph.region import Region
from onnxcheck.graph.save import declare, region_skeleton

FORMAT_VERSION = 1
METADATA_KEY = "onnxcheck"


def encode_region(region: Region) -> str:
    """A custom op cannot have a graph attribute. The constants follow the run-time inputs."""
    proto = region_skeleton(region)
    for value in region.constants:
        declare(proto.graph.input.add(), value, value.shape)
    return base64.b64encode(proto.SerializeToString()).decode()


def decode_region(text: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(base64.b64decode(text, validate=True))
    except (DecodeError, ValueError, TypeError) as error:
        raise InputError("a RunOn node holds a corrupt region") from error
