"""The frames in which a relay and its parent talk: a kind, a length, and that many bytes."""

from __future__ import annotations

from typing import IO

#: The relay's first words. What precedes them is a login script's or a wrapper's.
GREETING = b"\0onnxcheck relay\0\n"
LARGEST = 256 << 10  # bytes of data in a frame; small enough that a slow line never seems silent
PULSE_SECONDS = 2.0

# Both ways.
DATA = b"D"  # bytes for or from the worker
PULSE = b"P"  # the sender is still there
START = b"S"  # replace the worker; answered in kind, after the last frame of the old one
# To the relay.
DEADLINE = b"T"  # JSON: the seconds within which the worker must write, and the bytes that it has written
# From the relay.
LATE = b"L"  # the deadline has passed
ENDED = b"E"  # JSON: how the worker died, and its last words


def frame(kind: bytes, payload: bytes | memoryview = b"") -> bytes:
    return b"".join((kind, len(payload).to_bytes(4, "little"), payload))


def read(stream: IO[bytes]) -> tuple[bytes, bytes]:
    """Returns the next frame's kind and payload. Raises EOFError when the other end is gone."""
    head = stream.read(5)
    size = int.from_bytes(head[1:], "little")
    if len(head) < 5 or size > LARGEST or len(payload := stream.read(size)) < size:
        raise EOFError
    return head[:1], payload
