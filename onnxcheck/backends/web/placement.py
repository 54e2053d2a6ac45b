"""Reads where nodes run from the verbose log of a load, which is the only place where onnxruntime-web says so."""

from __future__ import annotations

import re

_HEADING = re.compile(r"(All nodes|Node\(s\)) placed on \[(\w+)\]\. Number of nodes: (\d+)")
_NODE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]\s+\w+ \((.*)\)")
_DEVICES = ("WebGpuExecutionProvider", "JsExecutionProvider")  # the second in older releases
#: Stands for nodes that the log counts and does not name.
_UNNAMED = "(unnamed nodes)"


def placement_in(log: str) -> tuple[list[str], list[str]]:
    """Returns the nodes on the GPU, and those elsewhere. A log that says nothing proves nothing."""
    on_device: list[str] = []
    elsewhere: list[str] = []
    _, *parts = _HEADING.split(log)
    for provider, count, listing in zip(parts[1::4], parts[2::4], parts[3::4], strict=True):
        names = _NODE.findall(listing)
        names += [_UNNAMED] * (len(names) < int(count))
        (on_device if provider in _DEVICES else elsewhere).extend(names)
    return on_device, elsewhere
