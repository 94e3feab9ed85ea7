"""The checksummed frames that journals and some smaller files are made of, and the version of a run's format."""

import struct
from zlib import crc32

VERSION = 2
READABLE_VERSIONS = (1, 2)
"""Format 2 only adds records, fields and forms of value to format 1, so one reader serves both."""

# A frame's head has these fields, and then their checksum.
FIELDS = struct.Struct("<IQI")  # The payload's length, the task whose output it is or 0, and the payload's checksum.
UINT32 = struct.Struct("<I")
HEAD_BYTES = FIELDS.size + UINT32.size


def with_checksum(data: bytes) -> bytes:
    return data + UINT32.pack(crc32(data))


def pack_frame(payload: bytes, task: int = 0) -> bytes:
    """Return a frame that holds this payload, which is the output of `task` unless that is 0."""
    return with_checksum(FIELDS.pack(len(payload), task, crc32(payload))) + payload


def unpack_frame(data: bytes) -> bytes | None:
    """Return the payload of the frame that `data` begins with, or None unless it is whole and no task's output."""
    if len(data) < HEAD_BYTES:
        return None
    length, _, _ = FIELDS.unpack_from(data)
    payload = data[HEAD_BYTES : HEAD_BYTES + length]
    return payload if data.startswith(pack_frame(payload)) else None
