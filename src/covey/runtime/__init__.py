"""The processes of a live run. They feed events to the state machines of `core`, and perform their actions."""
