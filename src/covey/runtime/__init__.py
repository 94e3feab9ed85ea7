"""The processes of a live run. They perform the core's actions."""
