"""The root, manager and launcher as state machines. No I/O, no clock."""
