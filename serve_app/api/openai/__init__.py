"""What Chat Completions and Completions have in common."""
