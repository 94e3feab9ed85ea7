"""Spreads the files of many nodes over buckets, since a shared file system is slow in a folder of thousands of entries.

The first few nodes of a run have their files directly in `journal/`, `nodes/` and so on. In a run of format 1 all
nodes have, so readers look in both places.
"""

import os
from zlib import crc32

_BUCKET = "bucket-"
_BUCKETS = 256
_LAST_PLAIN_NUMBER = 32
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def place_of(node: str) -> str:
    """Return a node's name with its bucket, if it has one: `n2` and `p3-n2` stay, and `n40` becomes `bucket-XX/n40`."""
    numbers = [part.lstrip(_LETTERS) or "0" for part in node.split("-")]
    if len(numbers) <= 2 and all(each.isdecimal() and int(each) <= _LAST_PLAIN_NUMBER for each in numbers):
        return node
    return f"{_BUCKET}{crc32(node.encode()) % _BUCKETS:02x}/{node}"


def incarnations_in(folder: str, node: str | None = None) -> list[tuple[str, int, str]]:
    """Return the node, the number and the path of each file `NODE.N` in a folder and its buckets, or of one node's.

    No name is tried that has not been listed, since NFS remembers for a while that a name was missing.
    """
    own_bucket = place_of(node).rpartition("/")[0] if node else None
    found = []
    for entry in os.listdir(folder):
        name, _, number = entry.rpartition(".")
        if number.isdecimal():
            if node in (None, name):
                found.append((name, int(number), f"{folder}/{entry}"))
        elif entry.startswith(_BUCKET) and own_bucket in (None, entry):
            found += incarnations_in(f"{folder}/{entry}", node)
    return found
