"""How a task is started, watched and stopped."""
