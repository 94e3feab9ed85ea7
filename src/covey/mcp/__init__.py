"""The Model Context Protocol server of `covey mcp`, which offers one run to an assistant. It needs `covey[mcp]`."""
