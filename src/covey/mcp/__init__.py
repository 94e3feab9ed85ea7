"""A Model Context Protocol server for one run. It needs the extra `covey[mcp]`."""
