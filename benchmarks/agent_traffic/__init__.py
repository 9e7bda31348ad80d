"""What a coding agent's turn costs in CPU, storage and memory."""
