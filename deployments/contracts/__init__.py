"""Everything that crosses a process border."""
