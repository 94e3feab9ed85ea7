"""Plain data: tasks, needs, nodes, id ranges, messages, records and errors."""
