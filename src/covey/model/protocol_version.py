"""The version of all messages between covey's processes. Processes that differ in it refuse each other.

Messages are tagged with the names of their classes, so raise it when one is renamed, as well as when one changes.
"""

PROTOCOL = 2
