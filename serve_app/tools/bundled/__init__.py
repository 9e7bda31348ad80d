"""The MCP servers of `baton tools`. Each is a process of its own, and no replica imports them."""
