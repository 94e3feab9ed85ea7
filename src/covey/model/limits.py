"""The limits that docs/reliability.md states. Input past one is refused."""

ARRAY_TASKS = 10**10
"""Tasks in one array, which costs the same whatever its size."""

LISTED_TASKS = 2_000_000
"""Tasks in one file, table or sweep, each of which is spelled out."""

FILE_BYTES = 256 << 20
"""A list of commands or a table."""

YAML_BYTES = 32 << 20

NESTING = 32
"""Levels in a YAML file."""

WORD_BYTES = (128 << 10) - 32
"""One argument, shell line or value. Linux passes no longer string to a program."""

MESSAGE_BYTES = 1 << 30
"""One message between two processes, and one journal frame."""

INLINE_BYTES = 64 << 10
"""Arguments and results above this size travel through a file, and not in messages."""

BACKLOG_BYTES = 256 << 20
"""What a client may have unfinished before `submit` blocks, or unread before the run pauses."""

CORES = 1 << 16
"""Cores on one node."""

LOCAL_NODES = 512
