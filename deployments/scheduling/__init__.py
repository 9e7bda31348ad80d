"""Which conversations have a place in an engine's KV cache. Nothing here does I/O or reads a clock."""
