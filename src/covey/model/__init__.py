"""The structures that all of covey shares (tasks, nodes, messages and records), and parsers for what users write.

Nothing here does I/O.
"""
