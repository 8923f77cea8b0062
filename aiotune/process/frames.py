"""The wire between host and worker: a length, then that many bytes.

Pickles go down. Only JSON comes back, since unpickling a worker's objects would import its
libraries, and their crashes, into the host.
"""

import struct
from typing import BinaryIO

HEADER = struct.Struct("<Q")
MAX_REPLY = 256 << 20


def read(stream: BinaryIO) -> bytes | None:
    """The next frame, or None at the end of the stream."""
    header = stream.read(HEADER.size)
    if len(header) < HEADER.size:
        return None
    (size,) = HEADER.unpack(header)
    body = stream.read(size)
    return body if len(body) == size else None


def pack(body: bytes) -> bytes:
    return HEADER.pack(len(body)) + body
