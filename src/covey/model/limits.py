"""The limits that docs/reference/limits.md states. Input past one is refused."""

ARRAY_TASKS = 10**10
"""Tasks in one array, which costs the same whatever its size."""

LISTED_TASKS = 2_000_000
"""Tasks in one file, table or sweep, each of which is spelled out."""

FILE_BYTES = 256 << 20
"""A list of commands or a table."""

YAML_BYTES = 32 << 20

NESTING = 32
"""Levels in a YAML file, or in plain data."""

WORD_BYTES = (128 << 10) - 32
"""One argument, shell line or value. Linux passes no longer string to a program."""

MESSAGE_BYTES = 1 << 30
"""One message between two processes, and one journal frame."""

INLINE_BYTES = 64 << 10
"""Arguments and results above this size travel through a file, and not in messages."""

BACKLOG_BYTES = 256 << 20
"""What a client may have unfinished before `submit` blocks, or unread before the run pauses."""

REPLICAS = 1000
"""Replicas of one task, or of one process of a group."""

GROUP_COPIES = 100_000
"""Copies of the processes of one group, spares included."""

TAG_LENGTH = 1024
"""Characters of a tag in a dataspace."""

LOG_BYTES = 16 << 20
"""What the root keeps of one process's calls for the sake of copies that lag behind its checkpoint."""

LENT_BYTES = 4 << 30
"""One value or file from a volunteer."""

CORES = 1 << 16
"""Cores on one node."""

LOCAL_NODES = 512
